"""The methods of GRPCInferenceService, and gRPC's own health check."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event, TensorResult
from handrail.core.records import Buffer
from handrail.core.repository import Repository, TensorModel
from handrail.core.streams import no_answer
from handrail.protocols.grpc.call import CALL_BYTES, GrpcCall
from handrail.protocols.grpc.infer import (
    Forwarding,
    parse_infer,
    read_parameters,
    read_shared,
    regions_for,
    render_infer,
)
from handrail.protocols.grpc.inputs import decode_infer
from handrail.protocols.grpc.stream import InferStream
from handrail.protocols.grpc.wire import decode, encode
from handrail.protocols.kserve import documents
from handrail.protocols.kserve.control import load_model, unload_model
from handrail.protocols.kserve.documents import parse_version
from handrail.protocols.kserve.placements import SharedTensors
from handrail.protocols.kserve.regions import ClientRegions, SharedRegions
from handrail.protocols.offload import MAX_INLINE_BYTES, offload
from handrail.schemas.messages import message_class, service_descriptor

_Fill = Callable[[Any, Any], Awaitable[None]]  # is given the request, and a response to fill in

_INFERENCE = service_descriptor("inference.GRPCInferenceService")
_HEALTH = service_descriptor("grpc.health.v1.Health")
_InferResponse = message_class("ModelInferResponse")
_PROBES = ("ServerLive", "ServerReady", "Check")
_REFUSED_METHODS = {
    "CudaSharedMemoryRegister": "CUDA shared memory",
    "TraceSetting": "the trace extension",
    "LogSettings": "the logging extension",
}


@dataclass(frozen=True, slots=True)
class GrpcMethod:
    name: str
    answer: Callable[[GrpcCall], Awaitable[None]]
    is_probe: bool  # it needs no key, and reads no message


class _ResultSink:
    def __init__(self) -> None:
        self.result: Event | None = None
        self.ended: asyncio.Future[HandrailError | None] = asyncio.Future()

    def send(self, event: Event) -> None:
        self.result = event

    def end(self, error: HandrailError | None) -> None:
        if not self.ended.cancelled():
            self.ended.set_result(error)


class InferenceService:
    def __init__(
        self,
        repository: Repository,
        header_pattern: re.Pattern[str] | None,
        regions: SharedRegions | None = None,
    ) -> None:
        self._repository = repository
        self._regions = regions or SharedRegions()
        self._header_pattern = header_pattern

    def methods(self) -> dict[str | None, GrpcMethod]:
        """By their paths."""
        fills: dict[str, _Fill] = {
            "ServerLive": self._server_live,
            "ServerReady": self._server_ready,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "ModelStatistics": self._model_statistics,
            "RepositoryIndex": self._index,
            "RepositoryModelLoad": self._load,
            "RepositoryModelUnload": self._unload,
            "CudaSharedMemoryStatus": _no_regions,
            "CudaSharedMemoryUnregister": _no_regions,
        }
        answers = {name: _unary(_INFERENCE.methods_by_name[name], fill) for name, fill in fills.items()}
        answers |= {name: partial(self._manage_regions, name) for name in _REGION_METHODS}
        answers |= {name: partial(_refuse, name) for name in _REFUSED_METHODS}
        answers |= {"ModelInfer": self._infer, "ModelStreamInfer": self._stream_infer}
        check = _unary(_HEALTH.methods_by_name["Check"], self._check_health)
        return {
            f"/{service.full_name}/{name}": GrpcMethod(name, answer, name in _PROBES)
            for service, served in ((_INFERENCE, answers), (_HEALTH, {"Check": check}))
            for name, answer in served.items()
        }

    async def _server_live(self, request: Any, response: Any) -> None:
        response.live = True

    async def _server_ready(self, request: Any, response: Any) -> None:
        response.ready = await self._is_ready()

    async def _check_health(self, request: Any, response: Any) -> None:
        response.status = response.SERVING if await self._is_ready() else response.NOT_SERVING

    async def _server_metadata(self, request: Any, response: Any) -> None:
        _fill(response, documents.server_metadata(has_shared_memory=self._regions.is_allowed))

    async def _model_ready(self, request: Any, response: Any) -> None:
        try:
            response.ready = await self._find(request.name, request.version).is_ready()
        except HandrailError:
            response.ready = False

    async def _model_metadata(self, request: Any, response: Any) -> None:
        version = parse_version(request.version)
        _fill(response, documents.model_metadata(self._repository, request.name, version))

    async def _model_config(self, request: Any, response: Any) -> None:
        config_json = self._find(request.name, request.version).info.config_json
        assert config_json, "every tensor model has a config"
        _fill(response.config, json.loads(config_json))

    async def _model_statistics(self, request: Any, response: Any) -> None:
        version = parse_version(request.version)
        _fill(response, documents.model_statistics(self._repository, request.name, version))

    async def _infer(self, call: GrpcCall) -> None:
        received = await decode_infer(await call.read_only())
        if received.unpacked_bytes:
            call.take_room(received.unpacked_bytes)
        address = received.message.model_name, received.message.model_version
        model = self._find(*address)
        infer = await parse_infer(received, model, self._forwarding(call), takes_stream=False)
        if infer.placements:
            shared = SharedTensors(infer.placements, regions_for(self._regions, call))
            call.take_room(shared.input_bytes)
            infer = await read_shared(infer, shared)
        if infer.shared or received.parsed_bytes > MAX_INLINE_BYTES:  # a reload may have replaced it
            model = self._find(*address)
        cancel = model.submit(infer.request, sink := _ResultSink())
        try:
            error = await sink.ended
        finally:
            cancel()
        if error or not isinstance(sink.result, TensorResult):
            raise error or no_answer(model)
        parts = encode(response := _InferResponse(), await render_infer(response, model, infer, sink.result))
        del received, infer, cancel  # `_reply` gives their room back
        await _reply(call, parts)

    async def _stream_infer(self, call: GrpcCall) -> None:
        await InferStream(self._repository, self._regions, call, self._forwarding(call)).run()

    async def _manage_regions(self, name: str, call: GrpcCall) -> None:
        fill = partial(_REGION_METHODS[name], regions_for(self._regions, call))
        await _unary(_INFERENCE.methods_by_name[name], fill)(call)

    async def _index(self, request: Any, response: Any) -> None:
        _refuse_repository_name(request)
        _fill(response, {"models": documents.repository_index(self._repository, ready_only=request.ready)})

    async def _load(self, request: Any, response: Any) -> None:
        _refuse_repository_name(request)
        await load_model(self._repository, request.model_name, read_parameters(request.parameters))

    async def _unload(self, request: Any, response: Any) -> None:
        _refuse_repository_name(request)
        await unload_model(self._repository, request.model_name, read_parameters(request.parameters))

    async def _is_ready(self) -> bool:
        try:
            await self._repository.check_ready()
        except HandrailError:
            return False
        return True

    def _find(self, name: str, version: str) -> TensorModel:
        return self._repository.find(name, parse_version(version))

    def _forwarding(self, call: GrpcCall) -> Forwarding | None:
        return Forwarding(call.metadata, self._header_pattern) if self._header_pattern else None


async def _register(regions: ClientRegions, request: Any, response: Any) -> None:
    regions.register(request.name, request.key, request.offset, request.byte_size)


async def _unregister(regions: ClientRegions, request: Any, response: Any) -> None:
    regions.unregister(request.name)


async def _list_regions(regions: ClientRegions, request: Any, response: Any) -> None:
    _fill(response, {"regions": {region["name"]: region for region in regions.status(request.name)}})


_REGION_METHODS = {
    "SystemSharedMemoryRegister": _register,
    "SystemSharedMemoryUnregister": _unregister,
    "SystemSharedMemoryStatus": _list_regions,
}


async def _no_regions(request: Any, response: Any) -> None:
    """None can be registered, and many clients list or unregister them out of habit."""


async def _refuse(name: str, call: GrpcCall) -> None:
    raise HandrailError(
        f"Handrail does not support {_REFUSED_METHODS[name]} ({name}).", ErrorCode.UNSUPPORTED
    )


def _unary(descriptor: MethodDescriptor, fill: _Fill) -> Callable[[GrpcCall], Awaitable[None]]:
    request_class = message_factory.GetMessageClass(descriptor.input_type)
    response_class = message_factory.GetMessageClass(descriptor.output_type)

    async def answer(call: GrpcCall) -> None:
        data = b"" if descriptor.name in _PROBES else await call.read_only()
        request, response = await offload(len(data), decode, request_class, data), response_class()
        await fill(request, response)
        await _reply(call, encode(response))

    return answer


async def _reply(call: GrpcCall, parts: list[Buffer]) -> None:
    call.give_room(call.request_bytes - CALL_BYTES)
    call.count_unread(size := sum(map(len, parts)))
    await call.write(parts, size)


def _fill(message: Message, document: dict[str, Any]) -> None:
    json_format.ParseDict(document, message)


def _refuse_repository_name(request: Any) -> None:
    if request.repository_name:
        raise HandrailError(
            "Handrail does not support repository_name; leave it empty.", ErrorCode.UNSUPPORTED
        )
