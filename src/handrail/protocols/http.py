"""What the HTTP protocols share: errors as responses, JSON bodies and server-sent events."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from handrail.core.errors import ErrorCode, HandrailError, internal_error

logger = logging.getLogger("handrail")

Endpoint = Callable[[Request], Awaitable[Response]]
Json = dict[str, Any]

KEEP_ALIVE_S = 15.0  # proxies commonly close a connection that has been silent for 30 or 60

_STATUSES = {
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


class EagerRoute(Route):
    """Its endpoint may be run with no Task, and calls `become_task` itself before it needs one."""


class PlainResponse(Response):
    """Starlette's own weighs many cases, and is a large part of a small request."""

    def __init__(self, body: bytes, content_type: bytes, status: int = 200) -> None:
        self.body, self.status_code = body, status
        self.raw_headers = [(b"content-length", b"%d" % len(body)), (b"content-type", content_type)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body})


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


def guarded(endpoint: Endpoint, render: Callable[[HandrailError], Response]) -> Endpoint:
    """Answer every failure in the protocol's own shape. An unexpected one is described only in the log."""

    async def guarded_endpoint(request: Request) -> Response:
        try:
            return await endpoint(request)
        except HandrailError as error:
            return render(error)
        except ClientDisconnect:
            return render(HandrailError("The connection closed before the body was complete."))
        except Exception:
            logger.exception("A request failed inside Handrail.")
            return render(internal_error())

    return guarded_endpoint


class EventStream(Response):
    """Server-sent events, one `data:` line for each item. With `keep_alive`, comments break a silence.

    However the response ends, it closes the items and their sources. Closing a generator that never
    started runs none of its code, so the items cannot be relied on to close a source that is at work.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        items: AsyncGenerator[bytes, None],
        *sources: AsyncGenerator[object, None],
        keep_alive: bool = False,
    ) -> None:
        self._items = items
        self._sources = sources
        self._keeps_alive = keep_alive
        self._sending = asyncio.Lock()
        self._sent_at = time.monotonic()
        self.status_code = 200
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as closing:
            for generator in (*self._sources, self._items):
                closing.push_async_callback(generator.aclose)
            await send(
                {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
            )
            if self._keeps_alive:
                closing.callback(asyncio.create_task(self._keep_alive(send)).cancel)
            async for item in self._items:
                await self._send(send, b"data: %s\n\n" % item)
        await send({"type": "http.response.body"})

    async def _send(self, send: Send, body: bytes) -> None:
        async with self._sending:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            self._sent_at = time.monotonic()

    async def _keep_alive(self, send: Send) -> None:
        while True:
            if (left_s := self._sent_at + KEEP_ALIVE_S - time.monotonic()) > 0:
                await asyncio.sleep(left_s)
            else:
                await self._send(send, b": keep-alive\n\n")
