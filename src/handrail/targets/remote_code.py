"""Whether the Python that a checkpoint names may run. `--trust-remote-code` sets the variable."""

import os

from handrail.core.errors import ErrorCode, HandrailError

_VARIABLE = "HF_TRUST_REMOTE_CODE"
_YES, _NO = ("y", "yes", "t", "true", "on", "1"), ("n", "no", "f", "false", "off", "0")


def trusts_remote_code() -> bool:
    value = os.environ.get(_VARIABLE) or "0"
    if value.lower() not in (*_YES, *_NO):
        raise HandrailError(f"{_VARIABLE} is '{value}'; it must be one of {', '.join((*_YES, *_NO))}.")
    return value.lower() in _YES


def needs_remote_code() -> HandrailError:
    message = "This checkpoint needs remote code. If you trust it, serve it with --trust-remote-code."
    return HandrailError(message, ErrorCode.UNSUPPORTED)


def refuse_if_untrusted(error: Exception) -> None:
    """Libraries say so in a paragraph that names their own argument, which the operator cannot pass."""
    if "trust_remote_code" in str(error) and not trusts_remote_code():
        raise needs_remote_code() from error
