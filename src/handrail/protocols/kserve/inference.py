"""The endpoints that run a model: infer, generate and generate_stream."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from starlette.responses import Response

from handrail.core.capacity import BodyBudget
from handrail.core.errors import ErrorCode, HandrailError, reportable
from handrail.core.events import Event, TensorFault, TensorResult
from handrail.core.model import Cancel
from handrail.core.repository import Repository, TensorModel
from handrail.core.requests import TensorRequest
from handrail.core.streams import ask, no_answer, stream
from handrail.protocols.http import EventStream, Request, Responder, error_event, error_response
from handrail.protocols.kserve import bodies
from handrail.protocols.kserve.classes import classify
from handrail.protocols.kserve.compression import choose_encoding, compress
from handrail.protocols.kserve.documents import parse_version, signature_of
from handrail.protocols.kserve.flat_bodies import parse_generate, render_generate
from handrail.protocols.kserve.headers import compile_header_pattern, forward_headers
from handrail.protocols.kserve.placements import SharedTensors, TensorPlacements
from handrail.protocols.kserve.regions import ClientRegions, SharedRegions
from handrail.protocols.offload import MAX_INLINE_BYTES, offload

_JSON_LENGTH_HEADER = bodies.JSON_LENGTH_HEADER.lower().encode()
_PASSING_TROUBLES = (ErrorCode.UNAVAILABLE, ErrorCode.OVERLOADED, ErrorCode.TIMED_OUT)


def addressed_version(request: Request) -> tuple[str, int | None]:
    version = request.path_params.get("version")
    return request.path_params.get("name", ""), None if version is None else parse_version(version)


def regions_for(regions: SharedRegions, request: Request) -> ClientRegions:
    return regions.of_client(request.client, lambda name: request.headers.get(name.encode()))


class Inference:
    def __init__(
        self, repository: Repository, header_pattern: str | None, regions: SharedRegions, budget: BodyBudget
    ) -> None:
        self._repository = repository
        self._regions = regions
        self._budget = budget
        self._header_pattern = compile_header_pattern(header_pattern)

    def infer(self, request: Request, responder: Responder) -> Cancel | None:
        body = request.body
        json_bytes = bodies.count_json_bytes(body, request.headers.get(_JSON_LENGTH_HEADER))
        model = self._find(request)  # an unknown model is reported before a broken body
        if json_bytes is None:
            call = bodies.parse_raw(body, signature_of(model))
        elif json_bytes <= MAX_INLINE_BYTES:
            call = bodies.parse_infer(body, json_bytes, request.limits.max_json_depth)
        else:
            responder.defer(self._infer_large, request, json_bytes)
            return None
        if call.placements:
            responder.defer(self._infer_shared, request, call, call.placements)
            return None
        sink = _InferSink(model, call, _encoding_for(request), responder)
        return model.submit(self._with_headers(model, call.request, request), sink)

    async def _infer_large(self, request: Request, json_bytes: int) -> Response:
        max_depth, signature = request.limits.max_json_depth, self._find(request).info.signature
        call = await offload(json_bytes, bodies.parse_infer, request.body, json_bytes, max_depth, signature)
        if call.placements:
            return await self._infer_shared(request, call, call.placements)
        model, encoding = self._find(request), _encoding_for(request)
        result = await ask(model, self._with_headers(model, call.request, request), TensorResult)
        return await _render_large(model, call, result, encoding)

    async def _infer_shared(
        self, request: Request, call: bodies.InferCall, placements: TensorPlacements
    ) -> Response:
        shared = SharedTensors(placements, regions_for(self._regions, request))
        held_bytes = self._budget.take(shared.input_bytes)  # as if they had come in the body
        try:
            filled = await shared.read_inputs(call.request)
            model = self._find(request)
            result = await ask(model, self._with_headers(model, filled, request), TensorResult)
        finally:
            self._budget.held_bytes -= held_bytes
        await shared.write_outputs(result)
        return await _render_large(model, call, result, _encoding_for(request))

    async def generate(self, request: Request) -> Response:
        model, call = await self._read_generate(request)
        async with aclosing(stream(model, call)) as events:
            first = await _next_result(events)
            if first is None or (not first.is_last and await _next_result(events)):
                count = "no response" if first is None else "more than one response"
                message = f"The model '{model.info.name}' sent {count}; use generate_stream for it."
                return error_response(message, 200)  # Triton's status for this
        response = Response(await _render(model, call, first), media_type="application/json")
        return await _compress_large(response, _encoding_for(request))

    async def generate_stream(self, request: Request) -> Response:
        model, call = await self._read_generate(request)
        events = stream(model, call)
        try:
            first = await _next_result(events)
            opening = await _render(model, call, first) if first else None
        except BaseException as error:
            await events.aclose()
            # Triton gives 400 whatever the model's code. A full queue or a restart is still worth a retry.
            if isinstance(error, HandrailError) and error.code not in _PASSING_TROUBLES:
                return error_response(error.message, 400)
            raise
        return EventStream(_relay(model, call, opening, events), events)

    async def _read_generate(self, request: Request) -> tuple[TensorModel, TensorRequest]:
        body, max_depth = request.body, request.limits.max_json_depth
        call = await offload(len(body), parse_generate, body, signature_of(self._find(request)), max_depth)
        model = self._find(request)
        return model, self._with_headers(model, call, request)

    def _find(self, request: Request) -> TensorModel:
        """Called after the last wait before `submit`, since a reload may replace a model during any."""
        name, version = addressed_version(request)
        return self._repository.find(name, version)

    def _with_headers(self, model: TensorModel, call: TensorRequest, request: Request) -> TensorRequest:
        if not self._header_pattern:
            return call
        headers = ((name.decode("latin-1"), value.decode("latin-1")) for name, value in request.header_list)
        return forward_headers(call, model.info, headers, self._header_pattern)


class _InferSink(msgspec.Struct):
    model: TensorModel
    call: bodies.InferCall
    encoding: str | None
    responder: Responder
    result: Event | None = None

    def send(self, event: Event) -> None:
        self.result = event

    def end(self, error: HandrailError | None) -> None:
        model, call, result, encoding = self.model, self.call, self.result, self.encoding
        if error or not isinstance(result, TensorResult):
            self.responder.fail(error or no_answer(model))
        elif _work_bytes(call, result, encoding) > MAX_INLINE_BYTES:
            self.responder.defer(_render_large, model, call, result, encoding)
        else:
            self.responder.run_soon(self._respond, result)

    def _respond(self, result: TensorResult) -> None:
        try:
            response = _compress(_render_infer(self.model, self.call, result), self.encoding)
        except Exception as failure:
            self.responder.fail(failure)
        else:
            self.responder.respond(response)


def _work_bytes(call: bodies.InferCall, result: TensorResult, encoding: str | None) -> int:
    """Those of the outputs that are more than copied."""
    size_bytes = 0
    for tensor in result.outputs:
        if encoding or call.class_counts or not call.wants_binary(tensor):
            size_bytes += len(tensor.data)
    return size_bytes


def _render_infer(model: TensorModel, call: bodies.InferCall, result: TensorResult) -> Response:
    if call.class_counts:
        result = classify(result, call.class_counts, signature_of(model))
    return bodies.render_infer(model.info, call, result)


async def _render_large(
    model: TensorModel, call: bodies.InferCall, result: TensorResult, encoding: str | None
) -> Response:
    response = await offload(_work_bytes(call, result, None), _render_infer, model, call, result)
    return await _compress_large(response, encoding)


async def _compress_large(response: Response, encoding: str | None) -> Response:
    """zlib lets go of the GIL, so many threads can be at it."""
    if encoding and len(response.body) > MAX_INLINE_BYTES:
        return await asyncio.to_thread(_compress, response, encoding)
    return _compress(response, encoding)


def _encoding_for(request: Request) -> str | None:
    accepted = request.headers.get(b"accept-encoding")
    return choose_encoding(accepted.decode("latin-1")) if accepted else None


def _compress(response: Response, encoding: str | None) -> Response:
    if encoding:
        response.body = compress(bytes(response.body), encoding)
        response.headers.update({"content-encoding": encoding, "content-length": str(len(response.body))})
    return response


async def _next_result(events: AsyncGenerator[Event, None]) -> TensorResult | None:
    """Raises a fault, after which the stream can be read on."""
    event = await anext(events, None)
    if isinstance(event, TensorFault):
        raise HandrailError(event.message, event.code)
    assert event is None or isinstance(event, TensorResult)
    return event


async def _render(model: TensorModel, call: TensorRequest, result: TensorResult) -> bytes:
    size_bytes = sum(len(tensor.data) for tensor in result.outputs)
    return await offload(size_bytes, render_generate, model.info, call, result)


async def _relay(
    model: TensorModel, call: TensorRequest, opening: bytes | None, events: AsyncGenerator[Event, None]
) -> AsyncGenerator[bytes, None]:
    """The status has gone out, so each error is an event. One that `events` raised has also ended it."""
    item = opening
    while item is not None:
        yield item
        try:
            result = await _next_result(events)
            item = await _render(model, call, result) if result else None
        except Exception as error:
            item = error_event(reportable(error))
