"""Who made the request being served, and what they may do."""

import secrets
from contextvars import ContextVar
from dataclasses import dataclass

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.records import record

NO_KEY_SCOPE = ""


@record
@dataclass(frozen=True, slots=True)
class Caller:
    """Stands for an API key, and reveals nothing of its secret."""

    name: str = ""  # fit for logs and labels; empty without a key
    # Only requests with equal scopes share cached work. None is for work that may be any key's, which
    # shares nothing. A hit shows in a reply's speed, so a shared cache would let one key
    # guess at another's prompt.
    scope: str | None = NO_KEY_SCOPE
    is_admin: bool = True  # whether it may load, replace and unload models and adapters
    models: tuple[str, ...] | None = None  # the names of those that it may use; None: all
    may_change_models: bool = False  # and so run any code; only a named admin key has this

    def may_use(self, model_name: str) -> bool:
        return self.models is None or model_name in self.models


KEYLESS = Caller()  # the server itself, and every client of a server that asks for no key

current_caller: ContextVar[Caller] = ContextVar("current_caller", default=KEYLESS)


def require_admin() -> None:
    if not current_caller.get().is_admin:
        message = "This API key is for inference only; it cannot load or unload models or adapters."
        raise HandrailError(message, ErrorCode.FORBIDDEN)


def salt_for(scope: str | None) -> str:
    """What a cache's keys are to include. For None, it never comes again."""
    return secrets.token_hex(16) if scope is None else scope
