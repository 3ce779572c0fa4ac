"""Where a URL points, and whether the server may go there. Nothing here touches the network."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_network

from urllib3.exceptions import LocationParseError
from urllib3.util import Url, parse_url

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_URL_CHARACTERS

Address = IPv4Address | IPv6Address

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?|\[[0-9a-f:.]+\]")
_GLOBAL_IPV6 = ip_network("2000::/3")
_CARRY_IPV4 = (ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96"))  # mapped, and NAT64
# `is_global` admits each of these in some release of Python.
_SPECIAL = tuple(
    map(
        ip_network,
        (
            "168.63.129.16/32",  # the host's agent, on every Azure machine
            "192.0.0.0/24",  # protocol assignments
            "192.88.99.0/24",  # 6to4 relays
            "224.0.0.0/4",  # multicast
            "2001::/23",  # protocol assignments, among them Teredo
            "2002::/16",  # 6to4, which tunnels to any IPv4 address
            "3fff::/20",  # documentation
        ),
    )
)


@dataclass(frozen=True, slots=True)
class ParsedUrl:
    """The only reading of a URL: the check, the connection and the request all take their parts from it."""

    is_secure: bool
    host: str  # lower-case ASCII, without brackets
    port: int
    authority: str  # for the Host header
    target: str  # path and query

    @property
    def url(self) -> str:
        return f"{'https' if self.is_secure else 'http'}://{self.authority}{self.target}"


def check_spelling(url: str) -> None:
    """Refuses what parsers disagree on."""
    if len(url) > MAX_URL_CHARACTERS:
        raise HandrailError(f"A media URL may have at most {MAX_URL_CHARACTERS:,} characters.")
    if re.search(r"[\\\x00-\x1f\x7f\ud800-\udfff]", url):
        raise HandrailError("A media URL must not contain a backslash or a control character.")


def locate(url: str) -> ParsedUrl:
    check_spelling(url)
    if not url.lower().startswith(("http://", "https://")):
        raise HandrailError("A media URL must start with http:// or https://.")
    if (parts := _split(url)) is None:
        raise HandrailError("The media URL has no valid host or port.")
    if parts.auth is not None:
        raise HandrailError("A media URL must not contain a user name or password.")
    assert parts.scheme is not None
    assert parts.host is not None
    port = parts.port or _DEFAULT_PORTS[parts.scheme]
    authority = parts.host if port == _DEFAULT_PORTS[parts.scheme] else f"{parts.host}:{port}"
    return ParsedUrl(parts.scheme == "https", parts.host.strip("[]"), port, authority, parts.request_uri)


def read_hosts(entries: Sequence[str]) -> frozenset[tuple[str, int | None]]:
    """From HOST or HOST:PORT to a host as `ParsedUrl` spells it, and its port."""
    hosts = set()
    for entry in entries:
        is_bare_ipv6 = entry.count(":") > 1 and not entry.startswith("[")
        parts = _split(f"http://[{entry}]" if is_bare_ipv6 else f"http://{entry}")
        if parts is None or parts.host is None or re.search("[/?#@]", entry):
            raise HandrailError(f"--media-host takes HOST or HOST:PORT, not '{entry}'.")
        hosts.add((parts.host.strip("[]").rstrip("."), parts.port))
    return frozenset(hosts)


def is_listed(location: ParsedUrl, hosts: frozenset[tuple[str, int | None]]) -> bool:
    return any((location.host.rstrip("."), port) in hosts for port in (None, location.port))


def is_public(address: Address) -> bool:
    if any(address in network for network in _CARRY_IPV4):
        address = IPv4Address(address.packed[-4:])
    if address.version == 6 and address not in _GLOBAL_IPV6:
        return False
    return address.is_global and not any(address in network for network in _SPECIAL)


def _split(url: str) -> Url | None:
    try:
        parts = parse_url(url)
    except (LocationParseError, ValueError):
        return None
    return parts if _HOST.fullmatch(parts.host or "") and parts.port != 0 else None
