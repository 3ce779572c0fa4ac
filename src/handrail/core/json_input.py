"""Reads a JSON body from a client."""

import codecs
import json
from contextlib import suppress
from typing import Any, NoReturn

from handrail.core.codec import Buffer
from handrail.core.errors import HandrailError


def parse_json(body: Buffer, *, allow_nan: bool = False) -> Any:
    if not len(body):
        raise HandrailError("The body is empty; it must be JSON.")
    try:
        return json.loads(str(body, "utf-8-sig"), parse_constant=None if allow_nan else _refuse_constant)
    except UnicodeDecodeError as error:
        raise HandrailError(f"The body is not valid JSON: byte {error.start} is not UTF-8.") from error
    except RecursionError as error:
        raise HandrailError("The body's JSON is nested too deeply.") from error
    except ValueError as error:
        raise HandrailError(f"The body is not valid JSON: {error}.") from error


def as_utf8(body: bytes) -> bytes:
    """Converts UTF-16 with a byte-order mark, as PowerShell writes files. Anything else is left alone."""
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with suppress(UnicodeError):
            return body.decode("utf-16").encode()
    return body


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
