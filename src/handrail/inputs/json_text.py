"""Reads a JSON body from a client.

Its structure is measured first, so that nothing is built for a document that is refused. That goes a slice at
a time, because one call into C holds the GIL until it returns.
"""

import codecs
import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, NoReturn

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import (
    DEFAULT_LIMITS,
    MAX_JSON_NODES,
    MAX_JSON_VALUES,
    MAX_PROMPT_CHARACTERS,
    past_limit,
)
from handrail.core.records import Buffer

SLICE_BYTES = 2**16

_LONGEST_ESCAPE = len(r"\ud83d\ude00")
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes: one level down, one level up
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))
_NOT_PUNCTUATION = _NOT_STRUCTURE.replace(b",", b"")


def parse_json(
    body: Buffer,
    max_depth: int = DEFAULT_LIMITS.max_json_depth,
    *,
    allow_nan: bool = False,
    bounded: bool = False,
) -> Any:
    """`bounded` is for the front, which many clients share: it limits the values, and shares the GIL."""
    if not len(body):
        raise HandrailError("The body is empty; it must be JSON.")
    body = as_utf8(bytes(body))
    if is_large := bounded and len(body) > SLICE_BYTES:
        check_counts(body)
    check_depth(body, max_depth)
    load = partial(json.loads, parse_constant=None if allow_nan else _refuse_constant)
    try:
        return _load_large(body, load) if is_large else load(str(body, "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise HandrailError(f"The body is not valid JSON: byte {error.start} is not UTF-8.") from error
    except RecursionError as error:
        raise HandrailError("The body's JSON is nested too deeply.") from error
    except ValueError as error:
        raise HandrailError(f"The body is not valid JSON: {error}.") from error


def _load_large(body: bytes, load: Callable[..., Any]) -> Any:
    """The hooks are there because a call into Python lets other threads run in the midst of a document."""
    strings: dict[str, str] = {}
    load = partial(
        load,
        parse_int=lambda text: int(text),
        parse_float=lambda text: strings.get(text) or float(text),
        object_hook=lambda fields: fields,
    )
    # One emoji makes a text take four bytes a character. So each long string, such as a clip in base64, is
    # read alone, and a number that no client can guess takes its place.
    pieces: list[bytes | memoryview] = []
    kept_to, view = 0, memoryview(body)
    with suppress(ValueError):  # only the whole text tells where it is broken
        for start, end in _find_long_strings(body):
            strings[key := f"0.{secrets.randbits(128)}"] = _load_string(view[start + 1 : end - 1])
            pieces += (view[kept_to:start], f" {key} ".encode())
            kept_to = end
        if pieces:
            return load(str(b"".join([*pieces, view[kept_to:]]), "utf-8-sig"))
    return load(str(body, "utf-8-sig"))


def _load_string(rest: memoryview) -> str:
    parts: list[str] = []
    while rest:
        size, part = _load_slice(rest)
        parts.append(part)
        rest = rest[size:]
    if sum(map(len, parts)) > MAX_PROMPT_CHARACTERS and not all(map(str.isascii, parts)):
        found = "The body has a string that is not ASCII, with too many characters"
        raise HandrailError(f"{found}; the limit is {MAX_PROMPT_CHARACTERS}.", ErrorCode.TOO_LONG)
    return "".join(parts)


def _load_slice(string: memoryview) -> tuple[int, str]:
    """Lengthened until it ends outside an escape, a character and a surrogate pair."""
    for size in range(SLICE_BYTES, SLICE_BYTES + _LONGEST_ESCAPE):
        with suppress(ValueError):
            part = json.loads(f'"{str(string[:size], "utf-8")}"')
            if not "\ud800" <= part[-1] <= "\udbff":
                return size, part
    raise ValueError


def _find_long_strings(text: bytes) -> Iterator[tuple[int, int]]:
    """Those that span a whole slice, with their quotes."""
    at = opening = 0
    is_long = False
    for piece, is_in_string in _slices(text):
        if (first := piece.find(b'"')) < 0:
            is_long = is_in_string
        else:
            if is_long:
                yield opening, at + first + 1
            opening, is_long = at + piece.rfind(b'"'), False
        at += len(piece)


def check_depth(text: bytes, max_depth: int) -> None:
    if is_too_deep(text, max_depth):
        found = "The body's JSON is nested too deeply"
        raise past_limit(found, max_depth, "--max-json-depth", ErrorCode.INVALID, unit="levels")


def is_too_deep(text: bytes, max_depth: int) -> bool:
    if len(text) <= SLICE_BYTES and text.count(b"[") + text.count(b"{") <= max_depth:
        return False
    depth = 0
    for piece, is_in_string in _slices(text):
        steps = _outside_strings(piece.translate(_STEPS, _NOT_STRUCTURE), is_in_string)
        if max_depth + 1 in accumulate(memoryview(steps).cast("b"), initial=depth):
            return True
        depth += 2 * steps.count(1) - len(steps)
    return False


def check_counts(text: bytes, subject: str = "The body's JSON") -> None:
    quotes = containers = commas = 0
    for piece, is_in_string in _slices(text):
        marks = piece.translate(None, _NOT_PUNCTUATION)
        quotes += marks.count(b'"')
        marks = _outside_strings(marks, is_in_string)
        containers += marks.count(b"[") + marks.count(b"{")
        commas += marks.count(b",")
        if quotes // 2 + containers > MAX_JSON_NODES:
            found = f"{subject} has too many strings, keys, lists and objects"
            raise HandrailError(f"{found}; the limit is {MAX_JSON_NODES}.")
        if commas >= MAX_JSON_VALUES:
            raise HandrailError(f"{subject} has too many values; the limit is {MAX_JSON_VALUES}.")


def blank_strings(text: bytes) -> bytes:
    """A copy in which every string is filled with zeros, so that a search finds only structure."""
    pieces = []
    for piece, is_in_string in _slices(text):
        parts, strings = piece.split(b'"'), slice(not is_in_string, None, 2)
        parts[strings] = map(bytes, map(len, parts[strings]))
        pieces.append(b'"'.join(parts))
    return b"".join(pieces)


def _slices(text: bytes) -> Iterator[tuple[bytes, bool]]:
    """With escaped quotes overwritten, and with whether each begins inside a string."""
    start, is_in_string = 0, False
    while piece := text[start : start + SLICE_BYTES]:
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            if piece.endswith(b"\\"):
                piece += b"_"  # for the character that it escapes
        yield piece, is_in_string
        start += len(piece)
        is_in_string ^= b'"' in piece and piece.count(b'"') % 2 == 1


def _outside_strings(marks: bytes, is_in_string: bool) -> bytes:
    # Quotes with no mark between them can go in pairs, which keeps the split short.
    return b"".join(marks.replace(b'""', b"").split(b'"')[is_in_string::2])


def as_utf8(body: bytes) -> bytes:
    """Converts UTF-16 with a byte-order mark, as PowerShell writes files. Anything else is left alone."""
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with suppress(UnicodeError):
            return body.decode("utf-16").encode()
    return body


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
