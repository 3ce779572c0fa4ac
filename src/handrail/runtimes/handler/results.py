"""Turns what a handler returned into a JSON body.

NumPy, torch and Pillow are recognised by their methods: the handler's environment may have none of them.
"""

import base64
import dataclasses
import datetime
import enum
import io
import json
import math
import uuid
from collections.abc import Mapping
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import HandlerResult

_JSON = "application/json"


def check_accept(accept: str) -> None:
    wanted = {entry.partition(";")[0].strip().lower() for entry in accept.split(",")}
    if accept and not wanted & {_JSON, "application/*", "*/*"}:
        raise HandrailError(f"A handler answers in {_JSON}, not {accept}.", ErrorCode.UNSUPPORTED)


def render_result(result: object) -> HandlerResult:
    try:
        text = json.dumps(_plain(result), ensure_ascii=False, separators=(",", ":"))
        return HandlerResult(text.encode(), _JSON)
    except Exception as error:  # the result's own methods run here, and may raise anything
        message = f"The handler's result cannot be written as JSON: {error}."
        raise HandrailError(message, ErrorCode.USER_CODE) from error


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(_array_as_list(value))
    return _plain_object(value)


def _array_as_list(array: Any) -> Any:
    if hasattr(array, "astype") and str(array.dtype) in ("float16", "float32"):
        # Through text, so that a float32 keeps its shortest form: 0.1 and not 0.10000000149.
        return array.astype("float32").astype(str).astype(float).tolist()
    return array.tolist()


def _plain_object(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, uuid.UUID):
        return str(value)
    if hasattr(value, "getbands"):
        png = io.BytesIO()
        value.save(png, format="PNG")
        return base64.b64encode(png.getvalue()).decode()
    raise TypeError(f"it holds a value of type {type(value).__name__}")
