"""Errors as gRPC statuses, which end every call in its trailers."""

import re
from enum import IntEnum
from urllib.parse import quote

from handrail.core.errors import ErrorCode, HandrailError
from handrail.protocols.http import printable


class GrpcStatus(IntEnum):
    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


_STATUSES = {
    ErrorCode.INVALID: GrpcStatus.INVALID_ARGUMENT,
    ErrorCode.TOO_LONG: GrpcStatus.INVALID_ARGUMENT,
    ErrorCode.FORBIDDEN: GrpcStatus.PERMISSION_DENIED,
    ErrorCode.NOT_FOUND: GrpcStatus.NOT_FOUND,
    ErrorCode.TOO_LARGE: GrpcStatus.RESOURCE_EXHAUSTED,
    ErrorCode.UNSUPPORTED: GrpcStatus.UNIMPLEMENTED,
    ErrorCode.UNAVAILABLE: GrpcStatus.UNAVAILABLE,
    ErrorCode.OVERLOADED: GrpcStatus.UNAVAILABLE,
    ErrorCode.TIMED_OUT: GrpcStatus.DEADLINE_EXCEEDED,
    ErrorCode.UNKNOWN: GrpcStatus.UNKNOWN,
    ErrorCode.ALREADY_EXISTS: GrpcStatus.ALREADY_EXISTS,
    ErrorCode.CANCELLED: GrpcStatus.CANCELLED,
}

# The details travel in a header, where a byte that is not plain ASCII takes three. A client that gets
# over 8 KiB of headers drops the status, and reports RESOURCE_EXHAUSTED in its place.
_MAX_DETAILS_BYTES = 2400
_GAP = b" [...] "
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


def status_of(error: HandrailError) -> GrpcStatus:
    return _STATUSES.get(error.code, GrpcStatus.INTERNAL)


def shutting_down() -> HandrailError:
    return HandrailError("The server is shutting down.", ErrorCode.UNAVAILABLE)


def encode_details(message: str) -> str:
    """Too long a message loses its middle: one that quotes its input often gives the cause last."""
    encoded = printable(message).encode()
    if len(encoded) > _MAX_DETAILS_BYTES:
        kept = (_MAX_DETAILS_BYTES - len(_GAP)) // 2
        encoded = encoded[:kept] + _GAP + encoded[-kept:]
    escaped = quote(encoded.decode(errors="ignore"), _UNESCAPED)
    return re.sub("^ | $", "%20", escaped)  # HTTP/2 allows no space at either end of a value
