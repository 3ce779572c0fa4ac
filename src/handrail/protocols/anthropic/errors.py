"""Anthropic's errors."""

from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError
from handrail.protocols.http import Json, json_response, printable, status_of

_OVERLOADED = 529
_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    _OVERLOADED: "overloaded_error",
}


class ThreadsUnsupportedError(HandrailError):
    """Anthropic's packages ask for a thread by default. Told this, they send whole chats instead."""

    def __init__(self) -> None:
        super().__init__("This server keeps no 'thread'; send the whole chat.", ErrorCode.UNSUPPORTED)


def error_document(message: str, status: int) -> Json:
    return {
        "type": "error",
        "error": {"type": _TYPES.get(status, "api_error"), "message": printable(message)},
    }


def describe_error(error: HandrailError) -> Json:
    # Clients go by these words to shorten their chat.
    opening = "The prompt is too long. " if error.code is ErrorCode.TOO_LONG else ""
    document = error_document(opening + error.message, _status(error))
    if isinstance(error, ThreadsUnsupportedError):
        document["error"]["details"] = {"error_code": "thread_unsupported_request"}
    return document


def render_error(error: HandrailError) -> Response:
    response = json_response(describe_error(error), status := _status(error))
    if status == _OVERLOADED:
        response.headers["retry-after"] = "1"
    return response


def _status(error: HandrailError) -> int:
    return _OVERLOADED if error.code is ErrorCode.OVERLOADED else status_of(error)
