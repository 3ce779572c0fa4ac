"""Errors as gRPC statuses."""

import logging
from typing import NoReturn

from grpc import StatusCode
from grpc.aio import ServicerContext

from handrail.core.errors import ErrorCode, HandrailError, internal_error
from handrail.protocols.http import printable

Context = ServicerContext[bytes, bytes]

_STATUSES = {
    ErrorCode.INVALID: StatusCode.INVALID_ARGUMENT,
    ErrorCode.TOO_LONG: StatusCode.INVALID_ARGUMENT,
    ErrorCode.NOT_FOUND: StatusCode.NOT_FOUND,
    ErrorCode.TOO_LARGE: StatusCode.RESOURCE_EXHAUSTED,
    ErrorCode.UNSUPPORTED: StatusCode.UNIMPLEMENTED,
    ErrorCode.UNAVAILABLE: StatusCode.UNAVAILABLE,
    ErrorCode.OVERLOADED: StatusCode.UNAVAILABLE,
    ErrorCode.TIMED_OUT: StatusCode.DEADLINE_EXCEEDED,
    ErrorCode.UNKNOWN: StatusCode.UNKNOWN,
    ErrorCode.ALREADY_EXISTS: StatusCode.ALREADY_EXISTS,
    ErrorCode.CANCELLED: StatusCode.CANCELLED,
}

# The details travel in a header, where a byte that is not plain ASCII takes three. A client that gets
# over 8 KiB of headers drops the status, and reports RESOURCE_EXHAUSTED in its place.
_MAX_DETAILS_BYTES = 2400
_GAP = b" [...] "


def fit_to_show(error: Exception) -> HandrailError:
    """An unexpected error is described only in the log."""
    if isinstance(error, HandrailError):
        return error
    logging.getLogger("handrail").error("A request failed inside Handrail.", exc_info=error)
    return internal_error()


def shutting_down() -> HandrailError:
    return HandrailError("The server is shutting down.", ErrorCode.UNAVAILABLE)


async def abort(context: Context, error: HandrailError) -> NoReturn:
    await context.abort(_STATUSES.get(error.code, StatusCode.INTERNAL), _details(error.message))


def _details(message: str) -> str:
    """Too long a message loses its middle: one that quotes its input often gives the cause last."""
    encoded = printable(message).encode()
    if len(encoded) > _MAX_DETAILS_BYTES:
        kept = (_MAX_DETAILS_BYTES - len(_GAP)) // 2
        encoded = encoded[:kept] + _GAP + encoded[-kept:]
    return encoded.decode(errors="ignore")
