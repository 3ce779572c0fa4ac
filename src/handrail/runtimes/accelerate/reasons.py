"""Why a call stays on transformers."""


class UnfitError(Exception):
    """The engine would not reproduce the call. Nothing of the user's has been changed or called yet.

    Each message is logged once, so none may hold anything that varies with the request.
    """


def reason_for(error: Exception) -> str:
    """As a clause for the middle of a sentence."""
    if isinstance(error, UnfitError):
        return str(error)
    cause = str(error).strip().partition("\n")[0].removesuffix(".")
    return f"the engine could not take the model ({type(error).__name__}: {cause})"
