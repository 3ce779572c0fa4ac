"""The endpoints that run a model: infer, generate and generate_stream."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import ParamSpec, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError, internal_error
from handrail.core.events import Event, TensorFault, TensorResult
from handrail.core.repository import Repository, TensorModel
from handrail.core.requests import TensorRequest
from handrail.core.streams import ask, stream
from handrail.protocols.bodies import read_body
from handrail.protocols.http import EventStream, error_response, printable
from handrail.protocols.kserve import bodies
from handrail.protocols.kserve.classes import classify
from handrail.protocols.kserve.compression import choose_encoding, compress
from handrail.protocols.kserve.documents import parse_version, signature_of
from handrail.protocols.kserve.flat_bodies import parse_generate, render_generate
from handrail.protocols.kserve.headers import compile_header_pattern, forward_headers

logger = logging.getLogger("handrail")

_P = ParamSpec("_P")
_T = TypeVar("_T")

_JSON_LENGTH_HEADER = bodies.JSON_LENGTH_HEADER.lower().encode()
_PASSING_TROUBLES = (ErrorCode.UNAVAILABLE, ErrorCode.OVERLOADED, ErrorCode.TIMED_OUT)
_MAX_INLINE_BYTES = 2**18  # converting or compressing this much takes a few milliseconds


def addressed_version(request: Request) -> tuple[str, int | None]:
    parameters = request.scope["path_params"]
    return parameters.get("name", ""), parse_version(
        parameters["version"]
    ) if "version" in parameters else None


class Inference:
    def __init__(self, repository: Repository, header_pattern: str | None) -> None:
        self._repository = repository
        self._header_pattern = compile_header_pattern(header_pattern)

    async def infer(self, request: Request) -> Response:
        """The busiest route, so a small and plain request skips every call that it can."""
        body, headers = await read_body(request), dict(request.scope["headers"])
        declared, max_depth = headers.get(_JSON_LENGTH_HEADER), request.scope["limits"].max_json_depth
        json_bytes = bodies.count_json_bytes(body, declared)
        model = self._find(request)  # an unknown model is reported before a broken body
        if json_bytes is None:
            call = bodies.parse_raw(body, signature_of(model))
        elif json_bytes <= _MAX_INLINE_BYTES:
            call = bodies.parse_infer(body, json_bytes, max_depth)
        else:
            call = await asyncio.to_thread(bodies.parse_infer, body, json_bytes, max_depth)
            model = self._find(request)
        result = await ask(model, self._with_headers(model, call.request, request), TensorResult)
        size_bytes = 0
        for tensor in result.outputs:
            size_bytes += len(tensor.data)
        if size_bytes <= _MAX_INLINE_BYTES and not call.class_counts:
            response = bodies.render_infer(model.info, call, result)
        else:
            response = await _render_large(model, call, result, size_bytes)
        return await _compressed(response, request) if b"accept-encoding" in headers else response

    async def generate(self, request: Request) -> Response:
        model, call = await self._read_generate(request)
        async with aclosing(stream(model, call)) as events:
            first = await _next_result(events)
            if first is None or (not first.is_last and await _next_result(events)):
                count = "no response" if first is None else "more than one response"
                message = f"The model '{model.info.name}' sent {count}; use generate_stream for it."
                return error_response(message, 200)  # Triton's status for this
        response = Response(await _render(model, call, first), media_type="application/json")
        return await _compressed(response, request)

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
        body, max_depth = await read_body(request), request.scope["limits"].max_json_depth
        call = await _convert(len(body), parse_generate, body, signature_of(self._find(request)), max_depth)
        model = self._find(request)
        return model, self._with_headers(model, call, request)

    def _find(self, request: Request) -> TensorModel:
        """Called after the last wait before `submit`, since a reload may replace a model during any."""
        return self._repository.find(*addressed_version(request))

    def _with_headers(self, model: TensorModel, call: TensorRequest, request: Request) -> TensorRequest:
        pattern = self._header_pattern
        return forward_headers(call, model.info, request.headers.items(), pattern) if pattern else call


async def _render_large(
    model: TensorModel, call: bodies.InferCall, result: TensorResult, size_bytes: int
) -> Response:
    if call.class_counts:
        result = await _convert(size_bytes, classify, result, call.class_counts, signature_of(model))
    text_bytes = sum(len(tensor.data) for tensor in result.outputs if not call.wants_binary(tensor))
    return await _convert(text_bytes, bodies.render_infer, model.info, call, result)


async def _convert(size_bytes: int, work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Large work goes to a thread, so that other clients are served meanwhile. Small work saves the trip."""
    if size_bytes <= _MAX_INLINE_BYTES:
        return work(*args, **kwargs)
    return await asyncio.to_thread(work, *args, **kwargs)


async def _compressed(response: Response, request: Request) -> Response:
    accepted = request.headers.get("accept-encoding")
    if accepted and (encoding := choose_encoding(accepted)):
        response.body = await _convert(len(response.body), compress, bytes(response.body), encoding)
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
    return await _convert(size_bytes, render_generate, model.info, call, result)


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
        except HandrailError as error:
            item = _error_event(error)
        except Exception:
            logger.exception("A request failed inside Handrail.")
            item = _error_event(internal_error())


def _error_event(error: HandrailError) -> bytes:
    return msgspec.json.encode({"error": printable(error.message)})
