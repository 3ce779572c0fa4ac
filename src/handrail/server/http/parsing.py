"""Turns the bytes of a connection into requests, and refuses those that are malformed or endless."""

from dataclasses import dataclass
from typing import Protocol
from urllib.parse import unquote

import httptools
from starlette.types import Scope

MAX_HEAD_BYTES = 2**16
MAX_BODY_CHUNKS = 2**16


class RefusalError(Exception):
    """Nothing more can be read from the connection."""

    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class Recipient(Protocol):
    def begin_request(self) -> None: ...

    def take_head(self, scope: Scope, *, keeps_alive: bool) -> None: ...

    def take_body(self, piece: bytes) -> None: ...

    def end_request(self) -> None: ...


@dataclass(slots=True)
class _KnownHead:
    """The head of a request that came whole and alone, with what was made of it."""

    text: bytes
    request_bytes: int  # with its body
    scope: Scope


class RequestParser:
    """The methods named `on_` are httptools' callbacks.

    A client mostly repeats its head byte for byte, and such a one is not parsed again.
    """

    def __init__(self, recipient: Recipient, connection_scope: Scope) -> None:
        self._recipient = recipient
        self._connection_scope = connection_scope
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._chunks = self._body_bytes = 0
        self._is_in_body = False
        self._undelivered_bytes = 0  # read since the last head or piece of body; httptools may hold them all
        self._begun = self._ended = 0  # requests
        self._reusable_scope: Scope | None = None  # of the last head, if more may follow it
        self._known: _KnownHead | None = None

    def feed(self, data: bytes) -> None:
        known, begun = self._known, self._begun
        if known and len(data) == known.request_bytes and data.startswith(known.text):
            self._repeat(known, data)
            return
        self._known, was_between_requests = None, begun == self._ended
        self._parse(data)
        if was_between_requests and self._begun == self._ended == begun + 1:
            self._remember(data)

    def _remember(self, request: bytes) -> None:
        """Only if nothing but the body follows the head, so that any bytes in that place are a body."""
        head_bytes = len(request) - self._body_bytes
        if self._reusable_scope and not self._chunks and request.find(b"\r\n\r\n") + 4 == head_bytes:
            self._known = _KnownHead(request[:head_bytes], len(request), self._reusable_scope)

    def _repeat(self, known: _KnownHead, data: bytes) -> None:
        self._recipient.begin_request()
        self._recipient.take_head({**known.scope}, keeps_alive=True)
        if body := data[len(known.text) :]:
            self._recipient.take_body(body)
        self._recipient.end_request()

    def _parse(self, data: bytes) -> None:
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
        self._url, self._headers, self._chunks, self._body_bytes = b"", [], 0, 0
        self._begun += 1
        self._recipient.begin_request()

    def on_url(self, piece: bytes) -> None:
        self._url += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._is_in_body:  # else it is a trailer, which comes too late for any check
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if self._undelivered_bytes > MAX_HEAD_BYTES and len(self._rebuild_head()) > MAX_HEAD_BYTES:
            raise _head_too_large()
        self._undelivered_bytes = 0
        if not self._parser.should_upgrade():
            self._is_in_body = True
            scope = self._make_scope()
            keeps_alive = self._parser.should_keep_alive() and scope["http_version"] == "1.1"
            self._reusable_scope = {**scope} if keeps_alive else None
            self._recipient.take_head(scope, keeps_alive=keeps_alive)

    def on_chunk_header(self) -> None:
        self._chunks += 1
        if self._chunks > MAX_BODY_CHUNKS + 1:  # the last is empty
            raise RefusalError(413, f"The body has too many chunks; the limit is {MAX_BODY_CHUNKS:,}.")

    def on_body(self, piece: bytes) -> None:
        self._undelivered_bytes = 0
        self._body_bytes += len(piece)
        self._recipient.take_body(piece)

    def on_message_complete(self) -> None:
        self._ended += 1
        if self._is_in_body:
            self._is_in_body = False
            self._recipient.end_request()

    def _make_scope(self) -> Scope:
        raw_path, _, query = self._url.partition(b"?")
        if not raw_path.startswith(b"/"):  # a whole URL, as a proxy is sent
            raw_path = b"/" + raw_path.partition(b"://")[2].partition(b"/")[2]
        path = raw_path.decode(errors="replace")
        return {
            **self._connection_scope,
            "http_version": self._parser.get_http_version(),
            "method": self._parser.get_method().decode(),
            "path": unquote(path) if "%" in path else path,
            "raw_path": raw_path,
            "query_string": query,
            "headers": self._headers,
        }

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


def _head_too_large() -> RefusalError:
    return RefusalError(431, f"The request's headers are too large; the limit is {MAX_HEAD_BYTES:,} bytes.")
