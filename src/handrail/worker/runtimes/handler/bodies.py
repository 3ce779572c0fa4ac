"""Turns a request into the one argument that a handler is called with."""

import re
from contextlib import suppress
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import DEFAULT_LIMITS, RequestLimits
from handrail.core.requests import HandlerRequest
from handrail.inputs.base64_text import decode_base64
from handrail.inputs.json_text import as_utf8, parse_json
from handrail.inputs.magic_bytes import detect_media_type
from handrail.worker.runtimes.handler.forms import (
    ReadImage,
    read_label,
    read_multipart,
    read_text,
    read_urlencoded,
)
from handrail.worker.runtimes.handler.images import ImageReader

_FORM = "application/x-www-form-urlencoded"
_BASE64_TASKS = ("automatic-speech-recognition", "audio-classification")
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff\x00)?(?:\s\x00?){0,4096}[{\[]")
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")


def parse_body(
    request: HandlerRequest,
    task: str = "",
    limits: RequestLimits = DEFAULT_LIMITS,
    *,
    decodes_images: bool = True,
) -> dict[str, Any]:
    read_image: ReadImage = ImageReader(limits).read if decodes_images else bytes
    data = _read(bytes(request.body), request.content_type, task, limits, read_image)
    # Before the query is looked at: its parameters do not bring this rule into play.
    if task in _BASE64_TASKS and "parameters" in data and isinstance(data.get("inputs"), str):
        data["inputs"] = _decode_audio(data["inputs"], task)
    if request.query and "parameters" not in data:
        data["parameters"] = {name: _query_value(text) for name, text in request.query.items()}
    return data


def _read(
    body: bytes, content_type: str, task: str, limits: RequestLimits, read_image: ReadImage
) -> dict[str, Any]:
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type.startswith("image/"):
        return {"inputs": read_image(body)}
    if media_type.startswith(("audio/", "video/")):
        return {"inputs": body}
    if media_type.startswith("multipart/"):
        return {"inputs": read_multipart(body, read_label(content_type), read_image)}
    if not body:
        raise HandrailError("The body is empty.")
    if media_type.endswith(("/json", "+json")):
        return _read_json(body, limits.max_json_depth)
    # Clients label JSON as whatever their default is: curl as a form, and a browser's fetch as text.
    if _JSON_START.match(body):
        if media_type in ("", _FORM):
            return _read_json(body, limits.max_json_depth)
        with suppress(HandrailError):
            return _read_json(body, limits.max_json_depth)
    if media_type.startswith("text/"):
        return {"inputs": read_text(body, read_label(content_type), "The body")}
    if media_type == _FORM and not detect_media_type(body):
        return {"inputs": read_urlencoded(body, read_label(content_type))}
    return {"inputs": _read_file(body, media_type, task, read_image)}


def _read_file(body: bytes, media_type: str, task: str, read_image: ReadImage) -> Any:
    """A body whose label, if it has one, does not say what it is."""
    if "audio" in task or "speech" in task:
        return body
    detected = detect_media_type(body)
    if detected.startswith("image/") if detected else "image" in task:
        return read_image(body)
    if not (detected or media_type):
        message = (
            "The body has no Content-Type, and is not a JSON object or a known image, audio or video file."
        )
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    return body


def _read_json(body: bytes, max_depth: int) -> dict[str, Any]:
    body = as_utf8(body)
    data = parse_json(body, max_depth)
    if not isinstance(data, dict) or not ("inputs" in data or "instances" in data):
        raise HandrailError("The body must be a JSON object with the key 'inputs'.")
    if b"0" * 19 in body.translate(_DIGITS_TO_ZEROS):  # spares nearly every body the walk
        _round_wide_integers(data)
    return data


def _round_wide_integers(data: dict[str, Any]) -> None:
    """Inference Endpoints' parser makes a float of an integer beyond 64 bits."""
    containers: list[Any] = [data]
    while containers:
        container = containers.pop()
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(value, dict | list):
                containers.append(value)
            elif isinstance(value, int) and not -(2**63) <= value < 2**64:
                try:
                    container[key] = float(value)
                except OverflowError as error:
                    raise HandrailError("The body holds an integer too large for a float.") from error


def _decode_audio(text: str, task: str) -> bytes:
    try:
        return decode_base64(text)
    except ValueError as error:
        message = f"For {task}, 'inputs' must be base64 or a data URL; URLs and paths are not read."
        raise HandrailError(message) from error


def _query_value(text: str) -> str | int | bool:
    """Only what Inference Endpoints converts: '0.7' and '-1' stay strings there too."""
    with suppress(ValueError):  # more digits than Python will read
        if text.isdecimal():
            return int(text)
    return {"true": True, "false": False}.get(text, text)
