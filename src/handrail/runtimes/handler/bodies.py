"""Turns a request into the one argument that a handler is called with."""

from contextlib import suppress
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.json_input import parse_json
from handrail.core.requests import HandlerRequest

# Any other type is read as JSON: curl labels its bodies as forms, and some clients send no label.
_NOT_JSON = ("audio/", "image/", "multipart/", "video/")


def parse_body(request: HandlerRequest) -> dict[str, Any]:
    if request.content_type.lower().startswith(_NOT_JSON):
        message = f"A handler takes a JSON body, not {request.content_type}."
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    data = parse_json(request.body)
    if not isinstance(data, dict) or not ("inputs" in data or "instances" in data):
        raise HandrailError("The body must be a JSON object with the key 'inputs'.")
    if request.query and "parameters" not in data:
        data["parameters"] = {name: _query_value(text) for name, text in request.query.items()}
    return data


def _query_value(text: str) -> str | int | bool:
    """Only what Inference Endpoints converts: '0.7' and '-1' stay strings there too."""
    with suppress(ValueError):  # more digits than Python will read
        if text.isdecimal():
            return int(text)
    return {"true": True, "false": False}.get(text, text)
