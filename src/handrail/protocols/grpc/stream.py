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
from handrail.protocols.grpc.infer import Forwarding, InferCall, parse_infer, render_infer
from handrail.protocols.grpc.statuses import Context, abort, fit_to_show, shutting_down
from handrail.protocols.grpc.wire import decode, encode
from handrail.protocols.http import printable
from handrail.protocols.kserve.documents import parse_version
from handrail.schemas.messages import message_class

# At either bound the stream is read no further, and HTTP/2's flow control holds the client back.
MAX_OPEN_REQUESTS = 1024
MAX_HELD_BYTES = 256 * 2**20  # of those requests, and of the responses that wait to be written

_Request = message_class("ModelInferRequest")
_Response = message_class("ModelStreamInferResponse")
_FINAL = "triton_final_response"


@dataclass(frozen=True, slots=True)
class _Asked:
    """What a response with no outputs says of its request. The model is named only if it exists."""

    id: str = ""
    model_name: str = ""
    model_version: str = ""


class _StreamEndedError(Exception):
    """Raised by one request to cancel all the others."""


class InferStream:
    def __init__(
        self, repository: Repository, context: Context, forwarding: Forwarding | None, *, ends_on_error: bool
    ) -> None:
        self._repository = repository
        self._context = context
        self._forwarding = forwarding
        self._ends_on_error = ends_on_error
        self._tasks = asyncio.TaskGroup()
        self._reading: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()  # gRPC takes one write at a time
        self._last_in_order: asyncio.Task[None] | None = None
        self._status: HandrailError | None = None  # to end the call with, in place of OK
        self._open_requests = 0
        self._held_bytes = 0
        self._request_ended = asyncio.Event()

    async def run(self) -> None:
        """gRPC cancels this when the client cancels or goes, and that closes every request's events."""
        try:
            async with self._tasks:
                self._reading = self._tasks.create_task(self._read())
        except* _StreamEndedError:
            pass
        if self._status:
            await abort(self._context, self._status)

    def drain(self) -> None:
        """Read no more. Clients keep idle streams open, which would hold up the server's exit."""
        if self._reading and self._reading.cancel():
            self._status = self._status or shutting_down()

    async def _read(self) -> None:
        while isinstance(data := await self._context.read(), bytes):
            self._open_requests += 1
            self._held_bytes += len(data)
            self._begin(data)
            while self._open_requests >= MAX_OPEN_REQUESTS or self._held_bytes >= MAX_HELD_BYTES:
                self._request_ended.clear()
                await self._request_ended.wait()

    def _begin(self, data: bytes) -> None:
        asked, earlier, size, is_in_order = _Asked(), self._last_in_order, len(data), True
        try:
            message = decode(_Request, data)
            asked = _Asked(message.id)
            model = self._repository.find(message.model_name, parse_version(message.model_version))
            asked = _Asked(message.id, message.model_name, message.model_version)
            if model.info.is_decoupled or model.info.kind is ModelKind.ENGINE:
                earlier, is_in_order = None, False
            call = parse_infer(message, self._forwarding, takes_stream=True)
            answering = self._answer(model, call, asked, earlier)
        except Exception as error:
            answering = self._fail(fit_to_show(error), asked, earlier, is_final=True)
        task = self._tasks.create_task(answering)
        task.add_done_callback(lambda _: self._release(size))
        if is_in_order:
            self._last_in_order = task

    def _release(self, request_bytes: int) -> None:
        self._open_requests -= 1
        self._held_bytes -= request_bytes
        self._request_ended.set()

    async def _answer(
        self, model: TensorModel, call: InferCall, asked: _Asked, earlier: asyncio.Task[None] | None
    ) -> None:
        """The last response is written after the events have ended, so no model waits for a slow reader."""
        last = _without_outputs(asked, is_final=True) if call.wants_empty_final else None
        try:
            async with aclosing(model.submit(call.request)) as events:
                async for event in events:
                    match event:
                        case TensorResult(is_last=True):
                            last = _result(model, call, event)
                        case TensorResult():
                            await self._write(_result(model, call, event), earlier)
                        case TensorFault(message, code):
                            await self._fail(HandrailError(message, code), asked, earlier, is_final=False)
        except _StreamEndedError:
            raise
        except Exception as error:
            await self._fail(fit_to_show(error), asked, earlier, is_final=True)
        else:
            await (self._write(last, earlier) if last else _wait_for(earlier))

    async def _fail(
        self, error: HandrailError, asked: _Asked, earlier: asyncio.Task[None] | None, *, is_final: bool
    ) -> None:
        if self._ends_on_error:
            await _wait_for(earlier)
            async with self._writing:
                self._status = error
                raise _StreamEndedError
        # Clients tell an error from a result by whether this is empty.
        message = printable(error.message) or "The model gave an error with no message."
        await self._write(_without_outputs(asked, is_final=is_final, error_message=message), earlier)

    async def _write(self, data: bytes, earlier: asyncio.Task[None] | None) -> None:
        self._held_bytes += len(data)
        try:
            await _wait_for(earlier)
            async with self._writing:
                await self._context.write(data)
        except aio.InternalError as error:  # the client has gone
            self._status = None
            raise _StreamEndedError from error
        finally:
            self._held_bytes -= len(data)


async def _wait_for(task: asyncio.Task[None] | None) -> None:
    """If that request ended the stream, this raises too, so that nothing is written after its error."""
    if task:
        await task


def _result(model: TensorModel, call: InferCall, result: TensorResult) -> bytes:
    response: Any = _Response()
    render_infer(response.infer_response, model, call, result)
    response.infer_response.parameters[_FINAL].bool_param = result.is_last
    return encode(response)


def _without_outputs(asked: _Asked, *, is_final: bool, error_message: str = "") -> bytes:
    fields: dict[str, object] = {"id": asked.id}
    if asked.model_name:
        fields |= {"model_name": asked.model_name, "model_version": asked.model_version}
        fields["parameters"] = {_FINAL: {"bool_param": is_final}}
    return encode(_Response(error_message=error_message, infer_response=fields))
