"""Who may use a server, and how they reach it."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class TlsFiles:
    certificate: str  # PEM, with its chain
    key: str


@dataclass(frozen=True, slots=True)
class AccessOptions:
    api_keys: tuple[str, ...] = field(
        default=(), repr=False
    )  # any of them will do; none: no key is asked for
    tls: TlsFiles | None = None
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()  # names under which a keyless server on loopback may be called
