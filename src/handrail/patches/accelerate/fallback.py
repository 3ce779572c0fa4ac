"""Why a call stays on transformers."""

import signal
import traceback

from handrail.core.errors import ErrorCode, HandrailError


class FallbackError(Exception):
    """The engine would not reproduce the call. Nothing of the user's has been changed or called yet.

    Each message is logged once, so none may hold anything that varies with the request.
    """


def reason_for(error: Exception) -> str:
    """As a clause for the middle of a sentence."""
    if isinstance(error, FallbackError):
        return str(error)
    cause = str(error).strip().partition("\n")[0].removesuffix(".")
    return f"the engine could not take the model ({type(error).__name__}: {cause})"


def reason_for_call(error: Exception) -> str:
    """Without the words of an error that a request's input may have caused."""
    if isinstance(error, HandrailError) and error.code is ErrorCode.UNSUPPORTED:
        return error.clause
    return str(error) if isinstance(error, FallbackError) else f"the call raised {type(error).__name__}"


def raise_if_signalled(error: Exception) -> None:
    """What a signal handler raises, such as a handler's own time limit, is no reason to fall back."""
    if isinstance(error, FallbackError):
        return
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
