"""One ModelStreamInfer call, which carries any number of requests to any models.

Requests reach their models in the order they came. Their responses leave in that order too, as clients
that set no id rely on. Only those of decoupled models and the engine leave as they are made.
"""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from grpc import aio

from handrail.core.errors import HandrailError
from handrail.core.events import TensorFault, TensorResult
from handrail.core.model import ModelKind
from handrail.core.repository import Repository, TensorModel
from handrail.core.streams import stream
from handrail.protocols.grpc.infer import Forwarding, InferCall, parse_infer, render_infer
from handrail.protocols.grpc.memory import Holding
from handrail.protocols.grpc.statuses import Context, abort, fit_to_show, shutting_down
from handrail.protocols.grpc.wire import decode, encode
from handrail.protocols.http import printable
from handrail.protocols.kserve.documents import parse_version
from handrail.schemas.messages import message_class

# At either bound the stream is read no further, and HTTP/2's flow control holds the client back.
MAX_OPEN_REQUESTS = 1024
MAX_HELD_BYTES = 128 * 2**20  # of those requests, and of the responses that wait to be written

_Request = message_class("ModelInferRequest")
_Response: Any = message_class("ModelStreamInferResponse")
_FINAL = "triton_final_response"


@dataclass(slots=True)
class _Exchange:
    """One request's place on the stream, and what a response with no outputs says of it."""

    request: bytes  # until it is read
    id: str = ""
    model_name: str = ""  # only of a model that exists
    model_version: str = ""
    turn: asyncio.Event | None = None  # is set when it may write; None: at any time
    next_turn: asyncio.Event | None = None  # that of the request which waits for this one

    async def wait_for_turn(self) -> None:
        if self.turn:
            await self.turn.wait()


class _StreamEndedError(Exception):
    """Raised by one request to cancel all the others."""


class InferStream:
    def __init__(
        self,
        repository: Repository,
        context: Context,
        forwarding: Forwarding | None,
        holding: Holding,
        *,
        ends_on_error: bool,
    ) -> None:
        self._repository = repository
        self._context = context
        self._forwarding = forwarding
        self._ends_on_error = ends_on_error
        self._reading: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()  # gRPC takes one write at a time
        self._next_turn: asyncio.Event | None = None
        self._status: HandrailError | None = None  # to end the call with, in place of OK
        self._has_sent_metadata = self._has_client_gone = False
        self._open_requests = 0
        self._holding = holding
        self._request_ended = asyncio.Event()

    async def run(self) -> None:
        """gRPC cancels this when the client cancels or goes, and that closes every request's events."""
        try:
            async with asyncio.TaskGroup() as tasks:
                self._reading = tasks.create_task(self._read(tasks))
        except* _StreamEndedError:
            pass
        if self._has_client_gone:
            raise asyncio.CancelledError  # as gRPC is about to; on a return it would try to send a status
        if self._status:
            await abort(self._context, self._status)

    def drain(self) -> None:
        """Read no more. Clients keep idle streams open, which would hold up the server's exit."""
        if self._reading and self._reading.cancel():
            self._status = self._status or shutting_down()

    async def _read(self, tasks: asyncio.TaskGroup) -> None:
        while isinstance(data := await self._context.read(), bytes):
            self._open_requests += 1
            self._hold(data)
            tasks.create_task(self._answer(_Exchange(data)))
            while self._is_full:
                self._request_ended.clear()
                await self._request_ended.wait()

    @property
    def _is_full(self) -> bool:
        is_heavy = self._holding.held_bytes >= MAX_HELD_BYTES or self._holding.is_scarce
        return is_heavy or self._open_requests >= MAX_OPEN_REQUESTS

    def _hold(self, data: bytes) -> None:
        """Or end the stream: an error for one request would only be more for a slow reader to hold up."""
        try:
            self._holding.take(len(data))
        except HandrailError as error:
            self._status = error
            raise _StreamEndedError from error

    async def _answer(self, exchange: _Exchange) -> None:
        """Tasks start in the order they were made, and this one first waits inside the model."""
        request_bytes = len(exchange.request)
        try:
            last = await self._relay(exchange, *self._open(exchange))
        except _StreamEndedError:
            raise
        except Exception as error:
            last = await self._render_error(exchange, fit_to_show(error), is_final=True)
        await (self._write(exchange, last) if last else exchange.wait_for_turn())
        if exchange.next_turn:
            exchange.next_turn.set()
        self._open_requests -= 1
        self._holding.release(request_bytes)
        self._request_ended.set()

    def _open(self, exchange: _Exchange) -> tuple[TensorModel, InferCall]:
        is_in_order = True
        try:
            message, exchange.request = decode(_Request, exchange.request), b""
            exchange.id = message.id
            model = self._repository.find(message.model_name, parse_version(message.model_version))
            exchange.model_name, exchange.model_version = message.model_name, message.model_version
            is_in_order = not (model.info.is_decoupled or model.info.kind is ModelKind.ENGINE)
            return model, parse_infer(message, model, self._forwarding, takes_stream=True)
        finally:
            if is_in_order:
                exchange.turn = self._next_turn
                exchange.next_turn = self._next_turn = asyncio.Event()

    async def _relay(self, exchange: _Exchange, model: TensorModel, call: InferCall) -> bytes | None:
        """Writes every response but the last, which it returns, so that no model waits for a slow reader."""
        last = _without_outputs(exchange, is_final=True) if call.wants_empty_final else None
        async with aclosing(stream(model, call.request)) as events:
            async for event in events:
                match event:
                    case TensorResult(is_last=True):
                        last = _render_result(model, call, event)
                    case TensorResult():
                        await self._write(exchange, _render_result(model, call, event))
                    case TensorFault(message, code):
                        fault = HandrailError(message, code)
                        await self._write(exchange, await self._render_error(exchange, fault, is_final=False))
        return last

    async def _render_error(self, exchange: _Exchange, error: HandrailError, *, is_final: bool) -> bytes:
        """Or end the stream with it, if the client asked for that."""
        if self._ends_on_error:
            await exchange.wait_for_turn()
            await self._writing.acquire()  # for good: nothing may follow
            self._status = error
            raise _StreamEndedError
        # Clients tell an error from a result by whether this is empty.
        message = printable(error.message) or "The model gave an error with no message."
        return _without_outputs(exchange, is_final=is_final, error_message=message)

    async def _write(self, exchange: _Exchange, data: bytes) -> None:
        self._hold(data)
        await exchange.wait_for_turn()
        async with self._writing:
            try:
                if not self._has_sent_metadata:
                    # Left to a first write that is then cancelled, gRPC would send it again with the status.
                    self._has_sent_metadata = True
                    await self._context.send_initial_metadata(())
                await self._context.write(data)
            except aio.InternalError as error:
                self._has_client_gone = True
                raise _StreamEndedError from error
        self._holding.release(len(data))


def _render_result(model: TensorModel, call: InferCall, result: TensorResult) -> bytes:
    response = _Response()
    render_infer(response.infer_response, model, call, result)
    response.infer_response.parameters[_FINAL].bool_param = result.is_last
    return encode(response)


def _without_outputs(exchange: _Exchange, *, is_final: bool, error_message: str = "") -> bytes:
    fields: dict[str, object] = {"id": exchange.id}
    if exchange.model_name:
        fields |= {"model_name": exchange.model_name, "model_version": exchange.model_version}
        fields["parameters"] = {_FINAL: {"bool_param": is_final}}
    return encode(_Response(error_message=error_message, infer_response=fields))
