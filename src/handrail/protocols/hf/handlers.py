"""Passes a request to a handler as it came, and relays its result or its stream."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError, internal_error
from handrail.core.events import Event, HandlerItem, HandlerResult
from handrail.core.model import Model
from handrail.core.requests import HandlerRequest
from handrail.core.streams import stream
from handrail.protocols.bodies import read_body
from handrail.protocols.http import EventStream, printable

logger = logging.getLogger("handrail")

CountError = Callable[[str], None]  # is given the name of a model that returned an error as a value

MAX_BACKLOG_BYTES = 64 * 2**20
_ITEM_OVERHEAD_BYTES = 64  # what holding an item costs besides its text


async def call_handler(model: Model, request: Request, count_error: CountError) -> Response:
    call = HandlerRequest(
        body=await read_body(request),
        content_type=request.headers.get("content-type", ""),
        accept=", ".join(request.headers.getlist("accept")),
        query=dict(request.query_params) if request.scope["query_string"] else {},
    )
    events = _counting_errors(model, call, count_error)
    first = await anext(events, None)  # a generator that fails before its first item still gets a status
    if isinstance(first, HandlerResult):
        await events.aclose()
        return Response(bytes(first.body), media_type=first.content_type)
    return EventStream(_Backlog(first, events).read(), events, keep_alive=True)


async def _counting_errors(
    model: Model, call: HandlerRequest, count_error: CountError
) -> AsyncGenerator[Event, None]:
    async with aclosing(stream(model, call)) as events:
        async for event in events:
            if isinstance(event, HandlerResult | HandlerItem) and event.holds_error:
                count_error(model.info.name)
            yield event


class _Backlog:
    """Takes items as fast as the handler yields them, and gives up on a client that falls too far behind.

    Making the handler wait for its reader would let one stalled client hold up all the others.
    """

    def __init__(self, first: Event | None, rest: AsyncGenerator[Event, None]) -> None:
        self._rest = rest
        self._items: deque[bytes] = deque()
        self._bytes = 0
        self._changed = asyncio.Event()
        if isinstance(first, HandlerItem):
            self._put(bytes(first.body))

    async def read(self) -> AsyncGenerator[bytes, None]:
        filling = asyncio.create_task(self._fill())
        filling.add_done_callback(lambda _: self._changed.set())
        try:
            while self._items or not filling.done():
                await self._changed.wait()
                self._changed.clear()
                while self._items:
                    self._bytes -= len(self._items[0]) + _ITEM_OVERHEAD_BYTES
                    yield self._items.popleft()
        finally:
            filling.cancel()
            await asyncio.wait([filling])

    async def _fill(self) -> None:
        try:
            async with aclosing(self._rest):
                async for event in self._rest:
                    assert isinstance(event, HandlerItem)
                    if self._bytes > MAX_BACKLOG_BYTES:
                        message = f"The client fell {MAX_BACKLOG_BYTES // 2**20} MiB behind the stream."
                        raise HandrailError(message, ErrorCode.TOO_LARGE)
                    self._put(bytes(event.body))
        except HandrailError as error:
            self._put_error(error)
        except Exception:
            logger.exception("A request failed inside Handrail.")
            self._put_error(internal_error())

    def _put(self, item: bytes) -> None:
        self._items.append(item)
        self._bytes += len(item) + _ITEM_OVERHEAD_BYTES
        self._changed.set()

    def _put_error(self, error: HandrailError) -> None:
        self._put(msgspec.json.encode({"error": printable(error.message)}))
