"""Which requests need no key, and which a server without keys lets in: all but a foreign web page's."""

import ipaddress
import re

from handrail.protocols.http import HeaderList, Request
from handrail.server.playground.files import FILE_PATHS
from handrail.settings.options import ANY_ORIGIN, AccessOptions

Headers = dict[bytes, bytes]

_FOREIGN_PAGE = "A web page from another origin may not call this server; --cors-origin lets one in."
_FOREIGN_HOST = "A browser may not call this server by that host name; --allowed-host adds a name."

_PROBES = frozenset({"/", "/health", "/ping", "/v2/health/live", "/v2/health/ready"})
_STATIC_FILES = FILE_PATHS  # which a browser loads before it can send a key

_HOST_NAME = re.compile(rb"(?:[a-z][a-z0-9+.-]*://)?(?:\[([^\]]*)\]|([^:]*))(?::\d*)?")
_HEADER_NAMES = re.compile(rb"[\w!#$%&'*+.^`|~, -]+")


def is_open(method: str, path: str) -> bool:
    """Whether anyone at all may make this request."""
    return method in ("GET", "HEAD") and (path in _PROBES or path in _STATIC_FILES)


class Origins:
    """The rules for browsers. A page can neither set nor remove Origin, Host or Sec-Fetch-*."""

    def __init__(self, access: AccessOptions) -> None:
        self._allows_any = ANY_ORIGIN in access.cors_origins
        self._origins = {origin.encode() for origin in access.cors_origins}
        self._hosts = {host.encode() for host in access.allowed_hosts}

    def allows(self, headers: Headers) -> bool:
        return b"origin" in headers and (self._allows_any or headers[b"origin"] in self._origins)

    def cors_headers(self, headers: Headers) -> HeaderList:
        if not self.allows(headers):
            return [(b"vary", b"origin")]
        origin = b"*" if self._allows_any else headers[b"origin"]
        return [
            (b"vary", b"origin"),
            (b"access-control-allow-origin", origin),
            (b"timing-allow-origin", origin),
            (b"access-control-expose-headers", b"*"),
        ]

    def objection(self, method: str, headers: Headers) -> str | None:
        """To a browser's request, on a server with no key."""
        if self.allows(headers):
            return None
        if not self._is_own_name(_host_name(headers.get(b"host", b""))):
            return _FOREIGN_HOST
        is_link = method == "GET" and headers.get(b"sec-fetch-dest") == b"document"
        return None if is_link or self._is_same_origin(headers) else _FOREIGN_PAGE

    def _is_own_name(self, name: bytes) -> bool:
        """A stranger can point a name of theirs at this machine, and their page is then of its origin.

        They cannot own an address, a name with no dot, or one under .localhost.
        """
        return name in self._hosts or b"." not in name or name.endswith(b".localhost") or _is_address(name)

    def _is_same_origin(self, headers: Headers) -> bool:
        """The browser's own word holds even behind a proxy, but is given only over TLS and on loopback."""
        if site := headers.get(b"sec-fetch-site"):
            return site in (b"same-origin", b"none")
        origin = headers.get(b"origin")
        if origin is None:
            return True
        return origin.partition(b"://")[2] == headers.get(b"host") or _host_name(origin) in self._hosts


def is_from_browser(request: Request) -> bool:
    """Every POST of a page has an Origin. Its GETs may have only the browser's name, or its languages."""
    headers = request.headers
    return (
        b"origin" in headers
        or b"sec-fetch-site" in headers
        or headers.get(b"user-agent", b"").startswith(b"Mozilla/")
        or (b"accept-language" in headers and _may_be_disguised_page(request))
    )


def _may_be_disguised_page(request: Request) -> bool:
    """Some browsers let a page replace User-Agent, but it cannot remove Accept-Language.

    Programs send that too. Node's also send Sec-Fetch-Mode, which a page cannot send without Sec-Fetch-Site.
    Phone apps do not, but they come over the network, where a server with no key is open to all anyway.
    """
    if request.method not in ("GET", "HEAD") or b"sec-fetch-mode" in request.headers:
        return False
    return request.server == "::1" or request.server.removeprefix("::ffff:").startswith("127.")


def preflight_headers(headers: Headers) -> dict[str, str]:
    """The names are given back, as a wildcard does not cover Authorization."""
    names = headers.get(b"access-control-request-headers", b"")
    return {
        "access-control-allow-methods": "GET, HEAD, POST, DELETE",
        "access-control-allow-headers": names.decode() if _HEADER_NAMES.fullmatch(names) else "authorization",
        "access-control-max-age": "600",
    }


def _host_name(host_or_origin: bytes) -> bytes:
    match = _HOST_NAME.fullmatch(host_or_origin.lower())
    return (match[1] or match[2] or b"") if match else host_or_origin


def _is_address(name: bytes) -> bool:
    try:
        ipaddress.ip_address(name.decode())
    except ValueError:
        return False
    return True
