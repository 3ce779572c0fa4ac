"""One ModelStreamInfer call, which carries any number of requests to any models.

Requests reach their models in the order they came. Their responses leave in that order too, as clients
that set no id rely on. Only those of decoupled models and the engine leave as they are made.
"""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Any

from httpunk import HTTPunkError

from handrail.core.access import current_caller
from handrail.core.capacity import SMALL_BYTES
from handrail.core.errors import HandrailError, reportable
from handrail.core.events import TensorFault, TensorResult
from handrail.core.model import ModelKind
from handrail.core.records import Buffer
from handrail.core.repository import Repository, TensorModel
from handrail.core.streams import stream
from handrail.protocols.grpc.call import WINDOW_BYTES, GrpcCall
from handrail.protocols.grpc.infer import (
    Forwarding,
    GrpcInferCall,
    parse_infer,
    read_shared,
    regions_for,
    render_infer,
)
from handrail.protocols.grpc.inputs import decode_infer
from handrail.protocols.grpc.statuses import GrpcStatus, shutting_down, status_of
from handrail.protocols.grpc.wire import delimit, encode
from handrail.protocols.http import printable
from handrail.protocols.kserve.documents import parse_version
from handrail.protocols.kserve.placements import SharedTensors
from handrail.protocols.kserve.regions import SharedRegions
from handrail.schemas.messages import message_class
from handrail.timing.record import RequestRecord, current_record

# At either bound the stream is read no further, and HTTP/2's flow control holds the client back.
MAX_OPEN_REQUESTS = 1024
MAX_HELD_BYTES = 128 * 2**20  # of those requests, and of the responses that wait to be written

_REQUEST_BYTES = 2**12  # about what an open request takes besides its message
_InferResponse: Any = message_class("ModelInferResponse")
_Response: Any = message_class("ModelStreamInferResponse")
_INFER_RESPONSE = 2  # the field's number
_FINAL = "triton_final_response"


@dataclass(slots=True)
class _StreamRequest:
    """One request's place on the stream, and what a response with no outputs says of it."""

    held_bytes: int  # of the request
    id: str = ""
    model_name: str = ""  # only of a model that exists
    model_version: str = ""
    turn: asyncio.Event | None = None  # is set when it may write; None: at any time
    next_turn: asyncio.Event | None = None  # that of the request which waits for this one

    async def wait_for_turn(self) -> None:
        if self.turn:
            await self.turn.wait()


class _StreamEndedError(Exception):
    """Raised by one request to cancel all the others. Its cause ends the call."""


class InferStream:
    def __init__(
        self, repository: Repository, regions: SharedRegions, call: GrpcCall, forwarding: Forwarding | None
    ) -> None:
        self._repository = repository
        self._regions = regions
        self._call = call
        self._forwarding = forwarding
        self._ends_on_error = ("triton_grpc_error", "true") in call.metadata
        self._reading: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()
        self._next_turn: asyncio.Event | None = None
        self._is_cut_short = False
        self._request_ended = asyncio.Event()

    async def run(self) -> None:
        """Cancelling this closes every request's events."""
        if self._call.connection.is_draining:
            raise shutting_down()
        self._call.on_drain = self._drain
        try:
            async with asyncio.TaskGroup() as tasks:
                self._reading = tasks.create_task(self._read(tasks))
        except ExceptionGroup as group:
            first: BaseException = group.exceptions[0]
            if isinstance(first, _StreamEndedError):  # its frames hold a request, and the group is in a cycle
                first = first.with_traceback(None).__cause__ or first
            raise first from None
        finally:
            self._reading = None  # once cancelled, it holds its frames, and so this
        if self._is_cut_short:
            raise shutting_down()

    def _drain(self) -> None:
        """Read no more. Clients keep idle streams open, which would hold up the server's exit."""
        if self._reading and self._reading.cancel():
            self._is_cut_short = True

    async def _read(self, tasks: asyncio.TaskGroup) -> None:
        while await self._read_one(tasks):
            while self._is_full:
                self._request_ended.clear()
                self._call.give_room(-WINDOW_BYTES)  # never refused, as the client may send it meanwhile
                await self._request_ended.wait()
                self._call.give_room(WINDOW_BYTES)

    @property
    def _is_full(self) -> bool:
        """It also waits while the server is short of room, well before it would be refused or cut off."""
        call, capacity = self._call, self._call.connection.capacity
        held_bytes = call.request_bytes + call.response_bytes
        is_scarce = any(2 * one.held_bytes >= one.max_bytes for one in (capacity.bodies, capacity.answers))
        # A further request must find room, if it is small.
        is_heavy = held_bytes >= (SMALL_BYTES // 2 if is_scarce else MAX_HELD_BYTES)
        return call.open_requests >= (1 if is_heavy else MAX_OPEN_REQUESTS)

    async def _read_one(self, tasks: asyncio.TaskGroup) -> bool:
        if (data := await self._call.read()) is None:
            return False
        self._call.take_room(_REQUEST_BYTES)
        exchange, is_in_order = _StreamRequest(len(data)), True
        opened: GrpcInferCall | HandrailError
        try:
            received = await decode_infer(data)
            message = received.message
            exchange.id = message.id
            model = self._repository.find(message.model_name, parse_version(message.model_version))
            exchange.model_name, exchange.model_version = message.model_name, message.model_version
            is_in_order = not (model.info.is_decoupled or model.info.kind is ModelKind.ENGINE)
            self._call.take_room(received.unpacked_bytes)
            exchange.held_bytes += received.unpacked_bytes
            opened = await parse_infer(received, model, self._forwarding, takes_stream=True)
            if opened.placements:
                shared = SharedTensors(opened.placements, regions_for(self._regions, self._call))
                self._call.take_room(shared.input_bytes)
                exchange.held_bytes += shared.input_bytes
                opened = await read_shared(opened, shared)
        except HandrailError as error:
            opened = error.with_traceback(None)
        if is_in_order:
            exchange.turn = self._next_turn
            exchange.next_turn = self._next_turn = asyncio.Event()
        tasks.create_task(self._answer(exchange, opened))
        return True

    async def _answer(self, exchange: _StreamRequest, opened: GrpcInferCall | HandrailError) -> None:
        """Tasks start in the order they were made, and this one first waits inside the model."""
        try:
            with self._recording():
                if isinstance(opened, HandrailError):
                    raise opened
                last = await self._relay(exchange, opened)
        except _StreamEndedError:
            raise
        except Exception as error:
            last = await self._render_error(exchange, reportable(error), is_final=True)
        del opened  # the client may be slow to read, and the request is no longer needed
        self._call.give_room(exchange.held_bytes)
        await (self._write(exchange, last) if last else exchange.wait_for_turn())
        if exchange.next_turn:
            exchange.next_turn.set()
        self._call.end_request(_REQUEST_BYTES)
        self._request_ended.set()

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Each request has a record of its own, as a stream may last for days and reach any model."""
        current_record.set(record := RequestRecord(current_caller.get().name))
        status = GrpcStatus.CANCELLED
        try:
            yield
            status = GrpcStatus.OK
        except HandrailError as error:
            status = status_of(error)
            raise
        finally:
            record.measure()
            if self._call.report_request:
                self._call.report_request(record, status)

    async def _relay(self, exchange: _StreamRequest, call: GrpcInferCall) -> list[Buffer] | None:
        """Writes every response but the last, which it returns, so that no model waits for a slow reader."""
        # Again, as a reload may have replaced it since the request was read.
        model = self._repository.find(exchange.model_name, parse_version(exchange.model_version))
        last = _without_outputs(exchange, is_final=True) if call.wants_empty_final else None
        async with aclosing(stream(model, call.request)) as events:
            async for event in events:
                match event:
                    case TensorResult(is_last=True):
                        last = await _render_result(model, call, event)
                    case TensorResult():
                        await self._write(exchange, await _render_result(model, call, event))
                    case TensorFault(message, code):
                        fault = HandrailError(message, code)
                        await self._write(exchange, await self._render_error(exchange, fault, is_final=False))
        return last

    async def _render_error(
        self, exchange: _StreamRequest, error: HandrailError, *, is_final: bool
    ) -> list[Buffer]:
        """Or end the stream with it, if the client asked for that."""
        if self._ends_on_error:
            await exchange.wait_for_turn()
            await self._writing.acquire()  # for good: nothing may follow
            raise _StreamEndedError from error
        # Clients tell an error from a result by whether this is empty.
        message = printable(error.message) or "The model gave an error with no message."
        return _without_outputs(exchange, is_final=is_final, error_message=message)

    async def _write(self, exchange: _StreamRequest, parts: list[Buffer]) -> None:
        self._call.count_unread(size := sum(map(len, parts)))
        await exchange.wait_for_turn()
        async with self._writing:
            try:
                await self._call.write(parts, size)
            except HTTPunkError as error:
                raise _StreamEndedError from error


async def _render_result(model: TensorModel, call: GrpcInferCall, result: TensorResult) -> list[Buffer]:
    response = _InferResponse()
    tail = await render_infer(response, model, call, result)
    response.parameters[_FINAL].bool_param = result.is_last
    return encode(_Response(), delimit(_INFER_RESPONSE, encode(response, tail)))


def _without_outputs(exchange: _StreamRequest, *, is_final: bool, error_message: str = "") -> list[Buffer]:
    fields: dict[str, object] = {"id": exchange.id}
    if exchange.model_name:
        fields |= {"model_name": exchange.model_name, "model_version": exchange.model_version}
        fields["parameters"] = {_FINAL: {"bool_param": is_final}}
    return encode(_Response(error_message=error_message, infer_response=fields))
