"""Turns the bytes of a connection into requests, and refuses those that are malformed or endless."""

import re
from collections import deque
from functools import lru_cache
from urllib.parse import unquote

import httptools
import msgspec

from handrail.protocols.http import HeaderList, Request

MAX_HEAD_BYTES = 2**16
MAX_BODY_CHUNKS = 2**16
MAX_PIPELINED = 64

_match_host = lru_cache(maxsize=16)(re.compile(rb"[\w.~%!$&'()*+,;=:\[\]-]*[ \t]*").fullmatch)


class RefusalError(Exception):
    """Nothing more can be read from the connection."""

    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class IncomingRequest(msgspec.Struct, gc=False):
    request: Request
    is_http_1_1: bool
    keeps_alive: bool
    pieces: list[bytes] | None  # of its body, not yet taken; None: the rest is dropped
    is_whole: bool = False


class RequestParser:
    """The methods named `on_` are httptools' callbacks."""

    def __init__(self, client: str, server: str) -> None:
        self.requests: deque[IncomingRequest] = deque()  # those with a whole head; the reader takes them
        self.is_in_request = False
        self._client, self._server = client, server
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: HeaderList = []
        self._incoming: IncomingRequest | None = None  # its body is being read
        self._chunks = 0
        self._undelivered_bytes = 0  # read since the last head or piece of body; httptools may hold them all

    def feed(self, data: bytes) -> None:
        self._undelivered_bytes += len(data)
        while data:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                if isinstance(error.__context__, RefusalError):
                    raise error.__context__ from None
                raise RefusalError(400, f"The request is not valid HTTP: {error}.") from error
        if self._undelivered_bytes > MAX_HEAD_BYTES:
            raise _head_too_large()

    def on_message_begin(self) -> None:
        self._url, self._headers, self._chunks, self.is_in_request = b"", [], 0, True

    def on_url(self, piece: bytes) -> None:
        self._url += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._incoming:  # else it is a trailer, which comes too late for any check
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if self._undelivered_bytes > MAX_HEAD_BYTES and len(self._rebuild_head()) > MAX_HEAD_BYTES:
            raise _head_too_large()
        self._undelivered_bytes = 0
        if self._parser.should_upgrade():
            return
        if len(self.requests) >= MAX_PIPELINED:
            raise RefusalError(429, "Too many requests wait on this connection.")
        is_http_1_1 = self._parser.get_http_version() == "1.1"
        keeps_alive = is_http_1_1 and self._parser.should_keep_alive()
        self._incoming = IncomingRequest(self._make_request(is_http_1_1), is_http_1_1, keeps_alive, [])
        self.requests.append(self._incoming)

    def on_chunk_header(self) -> None:
        self._chunks += 1
        if self._chunks > MAX_BODY_CHUNKS + 1:  # the last is empty
            raise RefusalError(413, f"The body has too many chunks; the limit is {MAX_BODY_CHUNKS:,}.")

    def on_body(self, piece: bytes) -> None:
        self._undelivered_bytes = 0
        if self._incoming and self._incoming.pieces is not None:
            self._incoming.pieces.append(piece)

    def on_message_complete(self) -> None:
        if self._incoming:
            self._incoming.is_whole, self._incoming, self.is_in_request = True, None, False

    def _make_request(self, is_http_1_1: bool) -> Request:
        target, _, query = self._url.partition(b"?")
        authority = None
        if not target.startswith(b"/"):  # a whole URL, as a proxy is sent
            authority, _, target = target.partition(b"://")[2].partition(b"/")
            target = b"/" + target
        if "%" in (path := target.decode("utf-8", "replace")):  # `in` is far slower on bytes
            path = unquote(target)
        method, headers = self._parser.get_method().decode(), self._headers
        request = Request(method, path, query, headers, dict(headers), self._client, self._server)
        _check_headers(request, is_http_1_1)
        if authority:  # RFC 9112, 3.2.2
            request.headers[b"host"] = authority
        return request

    def _decline_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 with each request, and httptools would skip the body of such a one."""
        if self._parser.get_method() == b"CONNECT":
            raise RefusalError(405, "This server is not a proxy.")
        self._headers = [header for header in self._headers if header[0] != b"upgrade"]
        head = self._rebuild_head()
        self._parser = httptools.HttpRequestParser(self)
        return head

    def _rebuild_head(self) -> bytes:
        version = self._parser.get_http_version().encode()
        first_line = b"%b %b HTTP/%b" % (self._parser.get_method(), self._url, version)
        return b"\r\n".join([first_line, *map(b": ".join, self._headers), b"", b""])


def _check_headers(request: Request, is_http_1_1: bool) -> None:
    """RFC 9112, 3.2 and 6.1."""
    headers, header_list = request.headers, request.header_list
    if (host := headers.get(b"host")) is None:
        if is_http_1_1:
            raise RefusalError(400, "An HTTP/1.1 request needs a Host header.")
    elif not _match_host(host):
        raise RefusalError(400, "The Host header is not a host's name or address.")
    if len(headers) < len(header_list) and sum(name == b"host" for name, _ in header_list) > 1:
        raise RefusalError(400, "The request has more than one Host header.")
    if b"transfer-encoding" in headers:
        codings = [value.strip().lower() for name, value in header_list if name == b"transfer-encoding"]
        if b"content-length" not in headers and codings[-1].endswith(b"chunked") and codings != [b"chunked"]:
            raise RefusalError(501, "The only transfer coding is chunked; compress with Content-Encoding.")


def _head_too_large() -> RefusalError:
    return RefusalError(431, f"The request's headers are too large; the limit is {MAX_HEAD_BYTES:,} bytes.")
