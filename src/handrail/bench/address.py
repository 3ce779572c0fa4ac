"""The URL of a server, checked once."""

from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

from handrail.core.errors import HandrailError

_DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": 8001, "grpcs": 8001}
_URL_PUNCTUATION = "/%:@!$&'()*+,;=?"


@dataclass(frozen=True, slots=True)
class BenchUrl:
    scheme: str
    host: str
    port: int
    path: str  # escaped, and with no slash at its end
    query: str  # with its question mark, or empty
    api_key: str | None = field(default=None, repr=False)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The headers of every request."""
        return (("authorization", f"Bearer {self.api_key}"),) if self.api_key else ()

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"


def parse_address(url: str, api_key: str | None = None) -> BenchUrl:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        path, query = (quote(part, _URL_PUNCTUATION) for part in (parts.path.rstrip("/"), parts.query))
    except ValueError as error:
        raise HandrailError(f"'{url}' is not a URL: {error}.") from error
    if parts.scheme not in _DEFAULT_PORTS or not host or not host.isprintable():
        raise HandrailError(f"'{url}' is not an http(s):// or grpc(s):// URL with a host.")
    if parts.username is not None:
        raise HandrailError("The URL cannot hold a user or a password.")
    port = _DEFAULT_PORTS[parts.scheme] if port is None else port
    return BenchUrl(parts.scheme, host, port, path, query and f"?{query}", api_key)
