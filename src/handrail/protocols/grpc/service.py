"""The methods of GRPCInferenceService, and gRPC's own health check."""

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import TensorResult
from handrail.core.records import Buffer
from handrail.core.repository import Repository, TensorModel
from handrail.core.streams import ask
from handrail.protocols.grpc.infer import Forwarding, parse_infer, read_parameters, render_without_data
from handrail.protocols.grpc.memory import SMALL_BYTES, Allowance, Holding
from handrail.protocols.grpc.statuses import Context, abort, fit_to_show, shutting_down
from handrail.protocols.grpc.stream import InferStream
from handrail.protocols.grpc.wire import decode, encode
from handrail.protocols.kserve import documents
from handrail.protocols.kserve.control import load_model, unload_model
from handrail.protocols.kserve.documents import parse_version
from handrail.schemas.messages import service_descriptor

_Handler = grpc.RpcMethodHandler
# It is given the request and a response to fill in. ModelInfer also returns its outputs' data.
_Method = Callable[[Any, Any, Context], Awaitable[list[Buffer] | None]]

_REFUSED_METHODS = {
    "SystemSharedMemoryRegister": "shared memory",
    "CudaSharedMemoryRegister": "shared memory",
    "TraceSetting": "the trace extension",
    "LogSettings": "the logging extension",
}


class InferenceService:
    def __init__(
        self,
        repository: Repository,
        header_pattern: re.Pattern[str] | None,
        allowance: Allowance,
        *,
        hides_key: bool = False,
    ) -> None:
        self._repository = repository
        self._header_pattern = header_pattern
        self._allowance = allowance
        self._hidden_header = "authorization" if hides_key else None
        self._streams: set[InferStream] = set()
        self._is_draining = False

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        inference = service_descriptor("inference.GRPCInferenceService")
        health = service_descriptor("grpc.health.v1.Health")
        methods: dict[str, _Method] = {
            "ServerLive": self._server_live,
            "ServerReady": self._server_ready,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "ModelStatistics": self._model_statistics,
            "ModelInfer": self._infer,
            "RepositoryIndex": self._index,
            "RepositoryModelLoad": self._load,
            "RepositoryModelUnload": self._unload,
            "SystemSharedMemoryStatus": _no_regions,
            "SystemSharedMemoryUnregister": _no_regions,
            "CudaSharedMemoryStatus": _no_regions,
            "CudaSharedMemoryUnregister": _no_regions,
        }
        handlers = {
            name: _unary(inference.methods_by_name[name], method, self._allowance)
            for name, method in methods.items()
        }
        handlers |= {name: _refusal(name, feature) for name, feature in _REFUSED_METHODS.items()}
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream_infer)
        check = _unary(health.methods_by_name["Check"], self._check_health, self._allowance)
        return [
            grpc.method_handlers_generic_handler(inference.full_name, handlers),
            grpc.method_handlers_generic_handler(health.full_name, {"Check": check}),
        ]

    def drain(self) -> None:
        self._is_draining = True
        for stream in self._streams:
            stream.drain()

    async def _server_live(self, request: Any, response: Any, context: Context) -> None:
        response.live = True

    async def _server_ready(self, request: Any, response: Any, context: Context) -> None:
        response.ready = await self._is_ready()

    async def _check_health(self, request: Any, response: Any, context: Context) -> None:
        response.status = response.SERVING if await self._is_ready() else response.NOT_SERVING

    async def _server_metadata(self, request: Any, response: Any, context: Context) -> None:
        _fill(response, documents.server_metadata())

    async def _model_ready(self, request: Any, response: Any, context: Context) -> None:
        try:
            response.ready = await self._find(request.name, request.version).is_ready()
        except HandrailError:
            response.ready = False

    async def _model_metadata(self, request: Any, response: Any, context: Context) -> None:
        version = parse_version(request.version)
        _fill(response, documents.model_metadata(self._repository, request.name, version))

    async def _model_config(self, request: Any, response: Any, context: Context) -> None:
        config_json = self._find(request.name, request.version).info.config_json
        assert config_json, "every tensor model has a config"
        _fill(response.config, json.loads(config_json))

    async def _model_statistics(self, request: Any, response: Any, context: Context) -> None:
        version = parse_version(request.version)
        _fill(response, documents.model_statistics(self._repository, request.name, version))

    async def _infer(self, request: Any, response: Any, context: Context) -> list[Buffer]:
        model = self._find(request.model_name, request.model_version)
        call = parse_infer(request, model, self._forwarding(context), takes_stream=False)
        return render_without_data(response, model, call, await ask(model, call.request, TensorResult))

    async def _stream_infer(self, requests: object, context: Context) -> None:
        if self._is_draining:
            await abort(context, shutting_down())
        ends_on_error = ("triton_grpc_error", "true") in _headers(context)
        holding = Holding(self._allowance, context)
        stream = InferStream(
            self._repository, context, self._forwarding(context), holding, ends_on_error=ends_on_error
        )
        self._streams.add(stream)
        try:
            await stream.run()
        finally:
            self._streams.remove(stream)

    async def _index(self, request: Any, response: Any, context: Context) -> None:
        _refuse_repository_name(request)
        _fill(response, {"models": documents.repository_index(self._repository, ready_only=request.ready)})

    async def _load(self, request: Any, response: Any, context: Context) -> None:
        _refuse_repository_name(request)
        await load_model(self._repository, request.model_name, read_parameters(request.parameters))

    async def _unload(self, request: Any, response: Any, context: Context) -> None:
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

    def _forwarding(self, context: Context) -> Forwarding | None:
        if self._header_pattern is None:
            return None
        shown = [(name, value) for name, value in _headers(context) if name != self._hidden_header]
        return Forwarding(shown, self._header_pattern)


async def _no_regions(request: Any, response: Any, context: Context) -> None:
    """None can be registered, and many clients list or unregister them out of habit."""


def _unary(descriptor: MethodDescriptor, method: _Method, allowance: Allowance) -> "_Handler[bytes, bytes]":
    request_class = message_factory.GetMessageClass(descriptor.input_type)
    response_class = message_factory.GetMessageClass(descriptor.output_type)

    async def answer(data: bytes, context: Context) -> bytes:
        try:
            if holding := (Holding(allowance, context) if len(data) > SMALL_BYTES else None):
                holding.take(len(data))
            response = response_class()
            raw_outputs = await method(decode(request_class, data), response, context)
            if len(encoded := encode(response, raw_outputs or ())) > SMALL_BYTES:
                (holding or Holding(allowance, context)).trade(len(encoded))
            return encoded
        except Exception as error:
            await abort(context, fit_to_show(error))

    return grpc.unary_unary_rpc_method_handler(answer)


def _refusal(name: str, feature: str) -> "_Handler[bytes, bytes]":
    async def refuse(data: bytes, context: Context) -> bytes:
        await abort(
            context, HandrailError(f"Handrail does not support {feature} ({name}).", ErrorCode.UNSUPPORTED)
        )

    return grpc.unary_unary_rpc_method_handler(refuse)


def _fill(message: Message, document: dict[str, Any]) -> None:
    json_format.ParseDict(document, message)


def _headers(context: Context) -> list[tuple[str, str]]:
    """Binary metadata, whose names end in -bin, is left out."""
    return [(name, value) for name, value in context.invocation_metadata() or () if isinstance(value, str)]


def _refuse_repository_name(request: Any) -> None:
    if request.repository_name:
        raise HandrailError(
            "Handrail does not support repository_name; leave it empty.", ErrorCode.UNSUPPORTED
        )
