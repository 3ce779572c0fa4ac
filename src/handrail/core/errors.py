"""The one error type that crosses layers. Each protocol maps its code to a status."""

import logging
from enum import Enum

from handrail.core.records import record
from handrail.core.shortages import is_disk_full, is_out_of_memory


@record
class ErrorCode(Enum):
    INVALID = "invalid"  # the request or the setting is wrong
    FORBIDDEN = "forbidden"  # the API key lacks the right
    NOT_FOUND = "not_found"
    TOO_LARGE = "too_large"
    TOO_LONG = "context_length_exceeded"  # the prompt; clients know it by this name, and shorten their chat
    UNSUPPORTED = "unsupported"
    UNAVAILABLE = "unavailable"  # the same request may succeed later
    OVERLOADED = "overloaded"  # so may this one: a queue is full
    TIMED_OUT = "timed_out"
    USER_CODE = "user_code"  # a handler or model raised; the message is its own
    INTERNAL = "internal"
    # Only Triton models report these three.
    UNKNOWN = "unknown"
    ALREADY_EXISTS = "already_exists"
    CANCELLED = "cancelled"


class HandrailError(Exception):
    """A failure whose message is fit to show: it names the cause and holds no traceback."""

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INVALID, exception_type: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.exception_type = exception_type  # the class that a handler raised, if the message is its text

    @property
    def clause(self) -> str:
        """The message, for the middle of a sentence."""
        return self.message[:1].lower() + self.message[1:].removesuffix(".")


def cancelled_error() -> HandrailError:
    return HandrailError("The request was cancelled.", ErrorCode.CANCELLED)


def reportable(error: BaseException) -> HandrailError:
    """The error itself if it is fit to show. Any other is a fault of ours, and only the log describes it.

    A lack of disk or memory is named as such, even if what met it blamed the request.
    """
    if not isinstance(error, HandrailError):
        logging.getLogger("handrail").error("A request failed inside Handrail.", exc_info=error)
    elif error.code not in (ErrorCode.INVALID, ErrorCode.USER_CODE):
        return error
    if is_disk_full(error):
        return HandrailError("The server could not write a file, as its disk is full.", ErrorCode.INTERNAL)
    if is_out_of_memory(error):
        return HandrailError("The server ran out of memory for this request.", ErrorCode.INTERNAL)
    return error if isinstance(error, HandrailError) else internal_error()


def internal_error() -> HandrailError:
    """What a client is told of a fault of ours. The caller logs the cause."""
    return HandrailError("The request failed; the server's log has the cause.", ErrorCode.INTERNAL)
