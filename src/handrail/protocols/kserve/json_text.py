"""JSON as Triton reads and writes it: NaN and Infinity are bare words, and nesting has a limit."""

import json
from typing import TypeVar

import msgspec

from handrail.core.errors import HandrailError
from handrail.core.limits import DEFAULT_LIMITS
from handrail.inputs.json_text import SLICE_BYTES, check_depth, parse_json

_T = TypeVar("_T")


def parse_document(text: bytes, shape: type[_T], max_depth: int = DEFAULT_LIMITS.max_json_depth) -> _T:
    try:
        if len(text) <= SLICE_BYTES:
            check_depth(text, max_depth)
            try:
                return msgspec.json.decode(text, type=shape)
            except (msgspec.DecodeError, UnicodeError):
                pass
        # The standard library is slower, but reads NaN, says where the JSON is broken, and shares the GIL.
        return msgspec.convert(parse_json(text, max_depth, allow_nan=True, bounded=True), shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise HandrailError(f"The body is not a valid request: {error}.") from error


def encode_json(value: object) -> bytes:
    """msgspec is the faster, but it writes null for NaN and infinity, and refuses half a surrogate pair."""
    try:
        if (encoded := msgspec.json.encode(value)).find(b"null") < 0:
            return encoded
    except UnicodeEncodeError:
        pass
    return json.dumps(value, separators=(",", ":")).encode()
