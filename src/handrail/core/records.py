"""Marks the types that may cross a process boundary. `wire.codec` builds no others."""

import dataclasses
from enum import Enum
from typing import TypeVar

Buffer = bytes | bytearray | memoryview

_T = TypeVar("_T", bound=type)

# Filled while modules are imported, and constant from then on.
TYPES_BY_NAME: dict[str, type] = {}
FIELDS_BY_TYPE: dict[type, tuple[str, ...]] = {}


def record(cls: _T) -> _T:
    """Let a dataclass or an enum cross a process boundary.

    No record is ever changed. Those made for every call are left unfrozen only as that is far quicker.
    """
    assert cls.__name__ not in TYPES_BY_NAME, f"two records are named {cls.__name__}"
    TYPES_BY_NAME[cls.__name__] = cls
    is_enum = issubclass(cls, Enum)
    FIELDS_BY_TYPE[cls] = ("value",) if is_enum else tuple(field.name for field in dataclasses.fields(cls))
    return cls
