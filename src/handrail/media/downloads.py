"""Downloads one http(s) URL. A name is resolved once for each hop, and only checked answers are dialled."""

import re
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPException
from urllib.parse import urljoin

from urllib3 import HTTPResponse
from urllib3.connection import HTTPConnection
from urllib3.exceptions import HTTPError

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_REDIRECTS
from handrail.media.addresses import Address, ParsedUrl, check_spelling, is_listed, is_public, locate
from handrail.media.fetch_limits import FetchLimits
from handrail.media.network import DeadlineSocket, NetworkAccess

_REDIRECTS = (301, 302, 303, 307, 308)
# A store may send a file compressed although it was not asked to. These expand in bounded pieces.
_ENCODINGS = ("", "identity", "gzip", "x-gzip", "deflate")
_HEADERS = {"Accept": "*/*", "Accept-Encoding": "identity", "Connection": "close", "User-Agent": "Handrail"}


class Downloader:
    def __init__(self, hosts: frozenset[tuple[str, int | None]], network: NetworkAccess) -> None:
        self._hosts = hosts
        self._network = network

    def download(self, url: str, limits: FetchLimits) -> bytes:
        location = locate(url)
        for _ in range(MAX_REDIRECTS + 1):
            with _explaining(location), self._get(location, limits) as response:
                if response.status not in _REDIRECTS:
                    return _read_body(response, location, limits)
                location = _follow(location, response.headers.get("Location", ""))
        raise HandrailError(f"The media URL redirects more than {MAX_REDIRECTS} times.")

    @contextmanager
    def _get(self, location: ParsedUrl, limits: FetchLimits) -> Iterator[HTTPResponse]:
        link = self._dial(location, limits)
        try:
            if location.is_secure:
                link.secure(self._network.trust(), location.host)
            with closing(HTTPConnection(location.host, location.port)) as connection:
                # Left to itself, it would resolve the name again, and might get another answer.
                connection.auto_open = False
                connection.sock = link
                headers = {"Host": location.authority, **_HEADERS}
                connection.request("GET", location.target, headers=headers, preload_content=False)
                with connection.getresponse() as response:
                    yield response
        finally:
            link.hang_up()

    def _dial(self, location: ParsedUrl, limits: FetchLimits) -> DeadlineSocket:
        for address in self._find_addresses(location, limits):
            limits.check_time()
            try:
                return DeadlineSocket(self._network.connect(address, location.port, limits), limits)
            except OSError:
                continue
        raise HandrailError(f"The media host {location.authority} accepts no connection.")

    def _find_addresses(self, location: ParsedUrl, limits: FetchLimits) -> list[Address]:
        try:
            addresses = self._network.look_up(location.host, limits)
        except OSError:
            addresses = []
        if not addresses:
            raise HandrailError(f"The media host {location.host} cannot be found.")
        if not (is_listed(location, self._hosts) or all(map(is_public, addresses))):
            raise HandrailError(
                f"The media host {location.authority} is not at a public address; "
                "the server fetches from it only if started with --media-host."
            )
        return addresses


@contextmanager
def _explaining(location: ParsedUrl) -> Iterator[None]:
    """The libraries' own messages quote the peer's bytes and name objects by address."""
    host = f"The media host {location.authority}"
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        cause = error.verify_message.rstrip(".")
        raise HandrailError(f"{host} has a certificate that cannot be trusted: {cause}.") from None
    except ssl.SSLError:
        raise HandrailError(f"{host} failed to make a TLS connection.") from None
    except (HTTPError, HTTPException, OSError, ValueError):
        raise HandrailError(f"{host} sent an answer that is damaged or cut short.") from None


def _follow(location: ParsedUrl, header: str) -> ParsedUrl:
    # Headers are read as Latin-1, but hosts write UTF-8.
    reference = re.sub("[\x80-\xff]", lambda byte: f"%{ord(byte[0]):02X}", header)
    try:
        if not reference:
            raise HandrailError("It names no URL.")
        check_spelling(reference)
        return locate(urljoin(location.url, reference))
    except HandrailError as error:
        raise HandrailError(f"A redirect from {location.authority} was refused. {error.message}") from None


def _read_body(response: HTTPResponse, location: ParsedUrl, limits: FetchLimits) -> bytes:
    if response.status != 200:
        raise HandrailError(f"The media host {location.authority} answered with status {response.status}.")
    if response.headers.get("Content-Encoding", "").lower() not in _ENCODINGS:
        raise HandrailError(f"The media host {location.authority} used a compression other than gzip.")
    limits.check_size(response.length_remaining or 0)
    return limits.collect(response.read)
