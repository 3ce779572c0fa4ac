"""TGI's errors. InferenceClient chooses its exception by `error_type`."""

from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError
from handrail.protocols.generation.replies import UnfinishedError
from handrail.protocols.http import Json, json_response, printable

_KINDS = {
    ErrorCode.FORBIDDEN: (403, "validation"),
    ErrorCode.TOO_LARGE: (413, "validation"),
    ErrorCode.INTERNAL: (424, "generation"),
    ErrorCode.UNAVAILABLE: (429, "overloaded"),
    ErrorCode.OVERLOADED: (429, "overloaded"),
    ErrorCode.TIMED_OUT: (504, "incomplete_generation"),
}


def describe_error(error: HandrailError) -> Json:
    return {"error": printable(error.message), "error_type": _kind(error)[1]}


def render_error(error: HandrailError) -> Response:
    return json_response(describe_error(error), _kind(error)[0])


def _kind(error: HandrailError) -> tuple[int, str]:
    if isinstance(error, UnfinishedError):
        return 500, "incomplete_generation"
    return _KINDS.get(error.code, (422, "validation"))
