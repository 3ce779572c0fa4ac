"""Reads a JSON body from a client."""

import codecs
import json
from contextlib import suppress
from itertools import accumulate
from typing import Any, NoReturn

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import DEFAULT_LIMITS, past_limit
from handrail.core.records import Buffer

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes: one level down, one level up
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))


def parse_json(
    body: Buffer, max_depth: int = DEFAULT_LIMITS.max_json_depth, *, allow_nan: bool = False
) -> Any:
    if not len(body):
        raise HandrailError("The body is empty; it must be JSON.")
    body = as_utf8(bytes(body))
    check_depth(body, max_depth)
    try:
        return json.loads(str(body, "utf-8-sig"), parse_constant=None if allow_nan else _refuse_constant)
    except UnicodeDecodeError as error:
        raise HandrailError(f"The body is not valid JSON: byte {error.start} is not UTF-8.") from error
    except RecursionError as error:
        raise HandrailError("The body's JSON is nested too deeply.") from error
    except ValueError as error:
        raise HandrailError(f"The body is not valid JSON: {error}.") from error


def check_depth(text: bytes, max_depth: int) -> None:
    if is_too_deep(text, max_depth):
        found = "The body's JSON is nested too deeply"
        raise past_limit(found, max_depth, "--max-json-depth", ErrorCode.INVALID, unit="levels")


def is_too_deep(text: bytes, max_depth: int) -> bool:
    """Counts the brackets outside strings, so that nothing is built for a document that is refused."""
    if text.count(b"[") + text.count(b"{") <= max_depth:
        return False
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Quotes with no bracket between them can go in pairs, which keeps the split short.
    structure = unescaped.translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    steps = memoryview(b"".join(structure.split(b'"')[::2])).cast("b")
    return max_depth + 1 in accumulate(steps)


def as_utf8(body: bytes) -> bytes:
    """Converts UTF-16 with a byte-order mark, as PowerShell writes files. Anything else is left alone."""
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with suppress(UnicodeError):
            return body.decode("utf-16").encode()
    return body


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
