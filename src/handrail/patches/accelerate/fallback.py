"""Why a call stays on transformers."""

import signal
import traceback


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


def raise_if_signalled(error: Exception) -> None:
    """What a signal handler raises, such as a handler's own time limit, is no reason to fall back."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
