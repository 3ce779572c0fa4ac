"""Turns records into bytes for another process, and back.

A packet is two lengths, a JSON outline, then every buffer in the order of the outline. Buffers are never
escaped or parsed, and decoding builds only types marked with `@record`, so a packet cannot run code.
Sequences come back as tuples, and buffers as views of the packet.
"""

import dataclasses
import io
import json
import struct
from enum import Enum
from typing import Any, TypeVar

Buffer = bytes | bytearray | memoryview
PREFIX = struct.Struct("<QQ")  # bytes of outline, bytes of buffers

_T = TypeVar("_T", bound=type)
_SCALARS = (str, int, float, bool, type(None))

# Filled while modules are imported, and constant from then on.
_types_by_name: dict[str, type] = {}
_fields_by_type: dict[type, tuple[str, ...]] = {}


def record(cls: _T) -> _T:
    """Let a dataclass or an enum cross a process boundary."""
    assert cls.__name__ not in _types_by_name, f"two records are named {cls.__name__}"
    _types_by_name[cls.__name__] = cls
    is_enum = issubclass(cls, Enum)
    _fields_by_type[cls] = ("value",) if is_enum else tuple(field.name for field in dataclasses.fields(cls))
    return cls


def encode(value: object) -> bytes:
    buffers: list[memoryview] = []
    outline = json.dumps(_flatten(value, buffers)).encode()
    return b"".join([PREFIX.pack(len(outline), sum(buffer.nbytes for buffer in buffers)), outline, *buffers])


def decode(outline: bytes, buffers: Buffer) -> Any:
    rest = memoryview(buffers)

    def restore(node: Any) -> Any:
        nonlocal rest
        if type(node) is list:
            return tuple(map(restore, node))
        if type(node) is not dict:
            return node
        ((tag, content),) = node.items()
        if tag == "buffer":
            buffer, rest = rest[:content], rest[content:]
            return buffer
        if tag == "dict":
            return dict(map(restore, content))
        return _types_by_name[tag](*map(restore, content))

    return restore(json.loads(outline))


def read_packet(stream: io.BufferedIOBase) -> Any:
    """Block until the next value has arrived. Its buffers are writable. EOFError: the peer has gone."""
    outline_bytes, buffer_bytes = PREFIX.unpack(_read_exactly(stream, PREFIX.size))
    return decode(bytes(_read_exactly(stream, outline_bytes)), _read_exactly(stream, buffer_bytes))


def _read_exactly(stream: io.BufferedIOBase, size: int) -> bytearray:
    data = bytearray(size)
    if size and stream.readinto(data) != size:
        raise EOFError
    return data


def _flatten(value: Any, buffers: list[memoryview]) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if (fields := _fields_by_type.get(type(value))) is not None:
        return {type(value).__name__: [_flatten(getattr(value, name), buffers) for name in fields]}
    if isinstance(value, tuple | list):
        return [_flatten(item, buffers) for item in value]
    if isinstance(value, dict):
        return {"dict": [_flatten(pair, buffers) for pair in value.items()]}
    buffers.append(memoryview(value))
    return {"buffer": buffers[-1].nbytes}
