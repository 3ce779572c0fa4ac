"""Who may use a server, and how they reach it."""

from dataclasses import dataclass, field

ANY_ORIGIN = "*"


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
