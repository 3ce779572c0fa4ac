"""What the HTTP protocols share: requests, routes, errors as responses, and server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import msgspec
from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import DEFAULT_LIMITS, RequestLimits
from handrail.core.model import Cancel

Json = dict[str, Any]
HeaderList = list[tuple[bytes, bytes]]  # the names are in lower case

KEEP_ALIVE_S = 15.0  # proxies commonly close a connection that has been silent for 30 or 60

_STATUSES = {
    ErrorCode.FORBIDDEN: 403,
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.TOO_LARGE: 413,
    ErrorCode.INTERNAL: 500,
    ErrorCode.UNAVAILABLE: 503,
    ErrorCode.OVERLOADED: 503,
    ErrorCode.TIMED_OUT: 504,
}


def status_of(error: HandrailError) -> int:
    return _STATUSES.get(error.code, 400)


def body_too_large(max_bytes: int, subject: str = "body") -> HandrailError:
    limit = f"{max_bytes} bytes" if max_bytes % 2**20 else f"{max_bytes // 2**20} MiB"
    return HandrailError(
        f"The {subject} is larger than the limit of {limit} (--max-body-size).", ErrorCode.TOO_LARGE
    )


class Request(msgspec.Struct, gc=False):
    """An endpoint gets it when its body has arrived, or has been refused."""

    method: str
    path: str
    query: bytes
    header_list: HeaderList
    headers: dict[bytes, bytes]  # the last of each name
    client: str  # this and the next: the addresses of the connection's ends
    server: str
    path_params: dict[str, str] = msgspec.field(default_factory=dict)
    limits: RequestLimits = DEFAULT_LIMITS
    content: bytes | HandrailError = b""

    @property
    def body(self) -> bytes:
        """A refusal is raised here, so that each protocol words it in its own shape."""
        if isinstance(self.content, HandrailError):
            # A new one: the frames that it passes hold the first, and the cycle would keep the body.
            raise HandrailError(self.content.message, self.content.code)
        return self.content


class PlainResponse(Response):
    """Starlette's own weighs many cases, and is a large part of a small request."""

    def __init__(self, body: bytes, content_type: bytes, status: int = 200) -> None:
        self.body, self.status_code = body, status
        self.raw_headers = [(b"content-length", b"%d" % len(body)), (b"content-type", content_type)]


def json_response(content: object, status: int = 200) -> Response:
    response = PlainResponse(msgspec.json.encode(content), b"application/json", status)
    if status in (429, 503):
        response.headers["retry-after"] = "1"
    return response


def printable(message: str) -> str:
    """An error may quote half a surrogate pair from the request, which UTF-8 cannot hold."""
    return message.encode(errors="backslashreplace").decode()


def error_response(message: str, status: int) -> Response:
    return json_response({"error": printable(message)}, status)


def render_error(error: HandrailError) -> Response:
    return error_response(error.message, status_of(error))


def error_event(error: HandrailError) -> bytes:
    """For a stream whose status has gone out."""
    return msgspec.json.encode({"error": printable(error.message)})


class Responder(Protocol):
    """The way back to one request's client. Whatever comes after the first answer is dropped."""

    def respond(self, response: Response) -> None: ...

    def fail(self, error: Exception) -> None:
        """Answer in the route's own shape. An unexpected error is described only in the log."""

    def defer(self, work: Callable[..., Awaitable[Response]], /, *arguments: object) -> None:
        """Answer with what this returns or raises, in a task that is cancelled if the client goes."""

    def run_soon(self, step: Callable[[Any], None], argument: object) -> None:
        """Now, or next to the same step of other requests, which then finds its code in the CPU's caches."""


# It answers now or from a later callback, and may raise instead. What it returns is called when the request
# ends, whether with its answer or with its client's going.
Endpoint = Callable[[Request, Responder], Cancel | None]
AsyncEndpoint = Callable[[Request], Awaitable[Response]]


def deferred(endpoint: AsyncEndpoint) -> Endpoint:
    return lambda request, responder: responder.defer(endpoint, request)


@dataclass(frozen=True, slots=True)
class Route:
    path: str  # with parameters in Starlette's spelling
    endpoint: Endpoint
    methods: tuple[str, ...] = ("GET",)
    render_error: Callable[[HandrailError], Response] = render_error


def prefers(headers: HeaderList, preference: bytes) -> bool:
    return any(name == b"prefer" and preference in value.lower() for name, value in headers)


class NamedEvent(NamedTuple):
    name: bytes
    data: bytes


class EventStream(Response):
    """Server-sent events, one `data:` line for each item. With `keep_alive`, comments break a silence.

    However the response ends, it closes the items and their sources. Closing a generator that never
    started runs none of its code, so the items cannot be relied on to close a source that is at work.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        items: AsyncGenerator[bytes | NamedEvent, None],
        *sources: AsyncGenerator[object, None],
        keep_alive: bool = False,
    ) -> None:
        self._items = items
        self._sources = sources
        self._keeps_alive = keep_alive
        self._sent_at = time.monotonic()
        self.status_code = 200
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def play(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        async with AsyncExitStack() as closing:
            for generator in (*self._sources, self._items):
                closing.push_async_callback(generator.aclose)
            if self._keeps_alive:
                closing.callback(asyncio.create_task(self._keep_alive(write)).cancel)
            async for item in self._items:
                lines = b"event: %s\ndata: %s\n\n" if isinstance(item, NamedEvent) else b"data: %s\n\n"
                await write(lines % item)
                self._sent_at = time.monotonic()

    async def _keep_alive(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            if (left_s := self._sent_at + KEEP_ALIVE_S - time.monotonic()) > 0:
                await asyncio.sleep(left_s)
            else:
                await write(b": keep-alive\n\n")
                self._sent_at = time.monotonic()
