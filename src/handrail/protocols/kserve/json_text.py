"""JSON as Triton reads and writes it: NaN and Infinity are bare words, and nesting has a limit."""

import json
from itertools import accumulate
from typing import TypeVar

import msgspec

from handrail.core.errors import HandrailError
from handrail.core.json_input import parse_json

MAX_JSON_DEPTH = 100

_T = TypeVar("_T")

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes: one level down, one level up
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))


def parse_document(text: bytes, shape: type[_T]) -> _T:
    if _is_too_deep(text):
        raise HandrailError(f"The body's JSON is nested too deeply; the limit is {MAX_JSON_DEPTH} levels.")
    try:
        try:
            return msgspec.json.decode(text, type=shape)
        except (msgspec.DecodeError, UnicodeError):
            # The standard library is slower, but it reads NaN and it says where the JSON is broken.
            return msgspec.convert(parse_json(text, allow_nan=True), shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise HandrailError(f"The body is not a valid request: {error}.") from error


def encode_json(value: object) -> bytes:
    """msgspec is the faster, but it writes null for NaN and infinity, and refuses half a surrogate pair."""
    try:
        if b"null" not in (encoded := msgspec.json.encode(value)):
            return encoded
    except UnicodeEncodeError:
        pass
    return json.dumps(value, separators=(",", ":")).encode()


def _is_too_deep(text: bytes) -> bool:
    """Counts the brackets outside strings, so that nothing is built for a document that is refused."""
    if text.count(b"[") + text.count(b"{") <= MAX_JSON_DEPTH:
        return False
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Quotes with no bracket between them can go in pairs, which keeps the split short.
    structure = unescaped.translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    steps = memoryview(b"".join(structure.split(b'"')[::2])).cast("b")
    return any(depth > MAX_JSON_DEPTH for depth in accumulate(steps))
