"""Who may use a server, and how they reach it."""

import secrets
from contextvars import ContextVar
from dataclasses import dataclass, field

ANY_ORIGIN = "*"
NO_KEY_SCOPE = ""

# Stands for the API key of the request being served, and reveals nothing of it. Only requests with equal
# scopes share cached work. None is for work that may be any key's, which shares nothing.
cache_scope: ContextVar[str | None] = ContextVar("cache_scope", default=NO_KEY_SCOPE)


def salt_for(scope: str | None) -> str:
    """What a cache's keys are to include. For None, it never comes again."""
    return secrets.token_hex(16) if scope is None else scope


@dataclass(frozen=True, slots=True)
class TlsFiles:
    certificate: str  # PEM, with its chain
    key: str


@dataclass(frozen=True, slots=True)
class AccessOptions:
    """Origins and hosts are in lower case, as browsers send them."""

    api_keys: tuple[str, ...] = field(default=(), repr=False)  # any will do; with none, none is asked for
    tls: TlsFiles | None = None
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()  # public names under which a browser may call a keyless server
    # Turns a key into its scope, in the same way on every port and ingress replica.
    scope_secret: bytes = field(default_factory=secrets.token_bytes, repr=False, compare=False)
