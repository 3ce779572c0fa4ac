"""The types of the settings' values. One parser reads a value from a flag, a file and a keyword."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


class PathKind(Enum):
    """What a value locates, for a settings file to anchor it to its own folder."""

    PATH = auto()
    PATH_OR_NAME = auto()  # a Hub id or a command, unless there is such a path


@dataclass(frozen=True, slots=True)
class ValueType:
    metavar: str  # empty: the flag takes no value
    expected: str  # ends the sentence "--flag takes ..."
    parse: Callable[[str], object] = str  # raises ValueError, or a HandrailError with a message of its own
    toml_types: tuple[type, ...] = (str,)
    path_kind: PathKind | None = None
    accepts: Callable[[Any], object] = lambda _: True  # a test of what `parse` gave
    reserved: tuple[str, ...] = ()  # words that are never paths


def text(metavar: str, path_kind: PathKind | None = None) -> ValueType:
    return ValueType(metavar, "a string", path_kind=path_kind)


def whole(least: int = 0, most: int | None = None, metavar: str = "N") -> ValueType:
    expected = f"a whole number from {least}{f' to {most}' if most else ''}"
    return ValueType(metavar, expected, int, (int,), accepts=lambda count: least <= count <= (most or 2**62))


def number(metavar: str, expected: str, accepts: Callable[[float], bool]) -> ValueType:
    return ValueType(metavar, expected, float, (int, float), accepts=accepts)


def choice(*choices: str) -> ValueType:
    def parse(given: str) -> str:
        return choices[[one.lower() for one in choices].index(given.lower())]

    return ValueType("|".join(choices), f"one of {', '.join(choices)}", parse)


def enum_choice(members: type[Enum]) -> ValueType:
    names = choice(*(member.value for member in members))
    return replace(names, parse=lambda given: members(names.parse(given)))


def boolean(given: str) -> bool:
    if given.lower() not in BOOLEANS:
        raise ValueError(given)
    return BOOLEANS[given.lower()]


def _size(given: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([kmgt])(i?)b", given.strip().lower())
    count = match and int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))
    if not count:
        raise ValueError(given)
    return count


def _size_or_bytes(given: str) -> int:
    return int(given) if re.fullmatch(r"[1-9][0-9]{0,17}", given) else _size(given)


def _pattern(given: str) -> str:
    try:
        return re.compile(given).pattern
    except (re.error, OverflowError) as error:
        raise ValueError(given) from error


SWITCH = ValueType("", "true or false", boolean, (bool,))
BOOLEAN = ValueType("BOOL", "true or false", boolean, (bool,))
PORT = whole(0, 65535, "PORT")
SECONDS = number("SECONDS", "a number of seconds from 0", lambda seconds: 0 <= seconds < math.inf)
# Of memory, a bare 4 could mean bytes or gigabytes, so it needs a unit.
SIZE = ValueType("SIZE", "a size such as 512MiB or 4GB", _size)
SIZE_OR_ZERO = ValueType(
    "SIZE", f"0 or {SIZE.expected}", lambda given: 0 if given == "0" else _size(given), (str, int)
)
SIZE_OR_BYTES = ValueType("SIZE", SIZE.expected, _size_or_bytes, (str, int))
PATTERN = ValueType("REGEX", "a regular expression", _pattern)
FILE = text("FILE", PathKind.PATH)
FOLDER = text("FOLDER", PathKind.PATH)
