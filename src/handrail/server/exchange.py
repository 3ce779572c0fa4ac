"""One HTTP request, from its head to the end of its answer, whatever carries it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
from starlette.responses import Response

from handrail.core.access import KEYLESS, Caller, current_caller
from handrail.core.capacity import BodyBudget
from handrail.core.errors import HandrailError, reportable
from handrail.core.limits import RequestLimits
from handrail.core.model import Cancel
from handrail.core.streams import cancel_once
from handrail.logs.lines import logged_as, open_request
from handrail.protocols.http import (
    EventStream,
    HeaderList,
    Request,
    Route,
    body_too_large,
    prefers,
    render_error,
)
from handrail.protocols.kserve.compression import decompress
from handrail.server.gate import Gate
from handrail.server.records import choose_request_id, server_timing
from handrail.server.routing import Router
from handrail.timing.record import RequestRecord, current_record

_CLIENT_LEFT = 499  # as nginx records it
_SERVER_TIMING = b"server-timing"


@dataclass(frozen=True, slots=True)
class HttpService:
    """What answers on one port."""

    router: Router
    limits: RequestLimits
    bodies: BodyBudget
    gate: Gate | None = None  # None for calls from inside the process


class Output(Protocol):
    """The carrier of an exchange."""

    def begin(self, status: int, headers: HeaderList, body: bytes | None) -> None:
        """With no body, `write` follows. ValueError: the headers cannot be sent, and nothing was."""

    async def write(self, piece: bytes) -> None:
        """Waits while the client is behind in its reading."""

    def write_trailer(self, name: bytes, value: bytes) -> None:
        """After a stream's last piece. It is dropped unless the client has asked for trailers."""

    def finish(self, *, is_whole: bool) -> None:
        """Comes exactly once, when no more of the request's work is running."""


class Exchange(msgspec.Struct, gc=False):
    """Its carrier calls `open`, `feed` for as long as it `wants_body`, and `cancel` if the client goes.

    Its end breaks every cycle that it or its request is in, and without the GC a field is quicker to set.
    """

    _service: HttpService
    _request: Request
    _output: Output
    wants_body: bool = False
    _record: RequestRecord = msgspec.field(default_factory=RequestRecord)
    _id: bytes = b""
    _open_ids: list[bytes] = msgspec.field(default_factory=list)  # see `open_request`
    _added_headers: HeaderList = msgspec.field(default_factory=list)
    _route: Route | None = None
    _caller: Caller = KEYLESS
    _pieces: list[bytes] = msgspec.field(default_factory=list)  # of the body, before its last
    _held_bytes: int = 0
    _task: asyncio.Task[None] | None = None
    _on_end: Cancel | None = None
    _status: int = 0  # once the response has begun
    _is_whole: bool = False
    _is_cancelled: bool = False
    _has_ended: bool = False

    def open(self) -> None:
        """A request that is refused here is never asked for its body."""
        service, request = self._service, self._request
        self._id = choose_request_id(request.headers.get(b"x-request-id"))
        self._added_headers.append((b"x-request-id", self._id))
        if service.gate:
            if isinstance(admitted := service.gate.admit(request, self._added_headers), Response):
                self.respond(admitted)
                return
            self._caller, self._record.key = admitted, admitted.name
        self._route, request.path_params = service.router.find(request.method, request.path)
        request.limits = service.limits
        if self._route is None:
            self.respond(service.router.refuse(request.method, request.path))
        # `int` would raise on a length with thousands of leading zeros, which HTTP allows.
        elif float(request.headers.get(b"content-length", 0)) > service.limits.max_body_bytes:
            self._dispatch_soon(body_too_large(service.limits.max_body_bytes))
        else:
            self.wants_body = True

    def feed(self, piece: bytes, *, is_last: bool) -> None:
        service, size = self._service, len(piece)
        try:
            if self._held_bytes + size > service.limits.max_body_bytes:
                raise body_too_large(service.limits.max_body_bytes)
            self._held_bytes = service.bodies.take(size, self._held_bytes)
        except HandrailError as error:
            self._pieces.clear()
            self._dispatch_soon(error)
            return
        if not is_last:
            if piece:
                self._pieces.append(piece)
            return
        body, encoding = piece, self._request.headers.get(b"content-encoding")
        if self._pieces:
            body, self._pieces = b"".join([*self._pieces, piece]), []
        if encoding and (name := encoding.decode("latin-1").strip().lower()) not in ("", "identity"):
            self.wants_body = False
            self._start(self._decompress(body, name))
        else:
            self._dispatch_soon(body)

    def cancel(self) -> None:
        self.wants_body, self._is_cancelled = False, True
        if self._task:
            cancel_once(self._task)
        else:
            self._end()

    # The endpoint's Responder.

    def respond(self, response: Response) -> None:
        if self._status or self._is_cancelled:
            return
        if isinstance(response, EventStream):
            self.defer(_given, response)
            return
        try:
            self._begin(response, response.body)  # type: ignore[arg-type]
        except ValueError as error:
            self.fail(error)
            return
        self._is_whole = True
        if not self._task:
            self._end()

    def fail(self, error: Exception) -> None:
        with logged_as(self._id):
            shown = reportable(error)
        self.respond((self._route.render_error if self._route else render_error)(shown))

    def defer(self, work: Callable[..., Awaitable[Response]], /, *arguments: object) -> None:
        if not (self._status or self._is_cancelled):
            self._start(self._answer(work, arguments))

    def run_soon(self, step: Callable[[Any], None], argument: object) -> None:
        if self._service.bodies.held_bytes > self._held_bytes:  # other requests are open
            asyncio.get_running_loop().call_soon(step, argument)
        else:
            copy_context().run(step, argument)

    async def _decompress(self, body: bytes, encoding: str) -> None:
        """Always in a thread, since a compressed body's size says little about the work."""
        try:
            content = await asyncio.to_thread(decompress, body, encoding, self._service.limits.max_body_bytes)
            self._held_bytes = self._service.bodies.take(len(content), self._held_bytes)
        except HandrailError as error:
            self._dispatch(error)
        else:
            self._dispatch(content)

    def _dispatch_soon(self, content: bytes | HandrailError) -> None:
        self.wants_body = False
        self.run_soon(self._dispatch, content)

    def _dispatch(self, content: bytes | HandrailError) -> None:
        """It runs in a context of its own."""
        if self._is_cancelled:
            return
        assert self._route
        self._request.content = content
        current_caller.set(self._caller)
        current_record.set(self._record)
        try:
            self._on_end = self._route.endpoint(self._request, self)
        except Exception as error:
            self.fail(error)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        context, self._open_ids[:] = copy_context(), [self._id]
        context.run(current_caller.set, self._caller)
        context.run(current_record.set, self._record)
        context.run(open_request.set, self._open_ids)
        self._task = asyncio.create_task(work, context=context)
        # Not a `finally` in the task, which may be cancelled before its first step.
        self._task.add_done_callback(self._after_task)

    async def _answer(self, work: Callable[..., Awaitable[Response]], arguments: tuple[object, ...]) -> None:
        response = await work(*arguments)
        if not isinstance(response, EventStream):
            self.respond(response)
        else:
            self._begin(response, None)
            await response.play(self._output.write)
            self._record.measure()
            if self._record.model:
                await self._write_final_timing(server_timing(self._record))
            self._is_whole = True

    async def _write_final_timing(self, timing: bytes) -> None:
        """Few clients can read a trailer. Some take a comment for an event, so that has to be asked for."""
        self._output.write_trailer(_SERVER_TIMING, timing)
        if prefers(self._request.header_list, _SERVER_TIMING):
            await self._output.write(b": %s: %s\n\n" % (_SERVER_TIMING, timing))

    def _after_task(self, task: asyncio.Task[None]) -> None:
        if task is not self._task:  # it has started the next
            return
        self._task = None
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.fail(error)
        if self._status or self._is_cancelled or task.cancelled():
            self._end()

    def _begin(self, response: Response, body: bytes | None) -> None:
        headers, record = response.raw_headers + self._added_headers, self._record
        record.measure()
        if record.model:
            headers.append((_SERVER_TIMING, server_timing(record)))
        self._output.begin(response.status_code, headers, body)
        self._status = response.status_code

    def _end(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        self._service.bodies.held_bytes -= self._held_bytes
        self._request.content, self._pieces = b"", []
        self._open_ids.clear()
        if on_end := self._on_end:
            self._on_end = None  # which holds this exchange: the cycle would keep both for the GC
            on_end()
        if gate := self._service.gate:
            if not self._is_whole:
                self._record.measure()
            status = self._status or _CLIENT_LEFT
            gate.report(self._request, self._id, self._route, status, self._record, self._is_cancelled)
        self._output.finish(is_whole=self._is_whole)


async def _given(response: Response) -> Response:
    return response
