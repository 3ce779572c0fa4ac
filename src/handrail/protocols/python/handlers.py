"""A value for a handler or a pipeline, as the body that a client would post; and the answer as a value."""

import json
import logging
import mimetypes
import os
from collections.abc import Mapping
from typing import Any

from handrail.core.errors import HandrailError
from handrail.core.events import HandlerItem, HandlerResult
from handrail.core.requests import HandlerRequest
from handrail.protocols.python.values import read_file, write_json

_JSON = "application/json"
_BINARY = "application/octet-stream"
_ACCEPT = f"image/png, {_BINARY}, {_JSON}"  # so that an image or bytes do not come back as base64


def read_handler_request(inputs: object, options: dict[str, Any]) -> HandlerRequest:
    if strangers := sorted(options.keys() - {"content_type"}):
        example = f'{{"inputs": ..., "parameters": {{"{strangers[0]}": ...}}}}'
        raise HandrailError(f"A handler or pipeline has no option '{strangers[0]}'; send it as in {example}.")
    content_type, file = options.get("content_type"), read_file(inputs)
    if content_type is not None and not (isinstance(content_type, str) and file is not None):
        raise HandrailError("content_type is a string that labels bytes or a file; other values go as JSON.")
    if file is None:
        body = inputs if isinstance(inputs, Mapping) else {"inputs": inputs}
        return HandlerRequest(write_json(body), _JSON, _ACCEPT)
    return HandlerRequest(file, content_type or guess_type(inputs), _ACCEPT)


def warn_of_truncation(event: HandlerResult | HandlerItem) -> None:
    """Where there is no header to say it."""
    if isinstance(event, HandlerResult) and event.truncated:
        message = "The model read only part of %d of a request's texts, which were too long."
        logging.getLogger("handrail").warning(message, event.truncated)


def handler_value(event: HandlerResult | HandlerItem) -> Any:
    warn_of_truncation(event)
    body = bytes(event.body)
    return json.loads(body) if isinstance(event, HandlerItem) or event.content_type == _JSON else body


def guess_type(source: object) -> str:
    """The worker tells an image, and JSON, by their first bytes."""
    media_type, encoding = mimetypes.guess_type(source) if isinstance(source, os.PathLike) else (None, None)
    return media_type if media_type and not encoding else _BINARY
