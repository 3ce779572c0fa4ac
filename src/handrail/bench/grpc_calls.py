"""KServe over gRPC: one call for each request, or one stream for each client."""

import asyncio
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any

import msgspec
from google.protobuf.message import DecodeError, Message
from grpc import ChannelCredentials, StatusCode, aio, ssl_channel_credentials

from handrail.bench.address import BenchUrl
from handrail.bench.options import Workload
from handrail.bench.targets import BenchTarget, RequestError, RequestSample
from handrail.bench.tensors import Parameters, SyntheticInputs, TritonConfig, pack, read_config
from handrail.core.errors import HandrailError
from handrail.core.tensors import Tensor, pack_strings
from handrail.schemas.messages import message_class, to_plain

_InferRequest: Any = message_class("ModelInferRequest")

_SERVICE = "/inference.GRPCInferenceService"
_UNARY, _STREAM = "ModelInfer", "ModelStreamInfer"
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_NO_TEXT = pack_strings([b""])
_CHANNEL_OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),  # or else all the clients share one connection
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
)


class _DataInput(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: list[Any]


class _DataOutput(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    parameters: Parameters = {}


class _DataBody(msgspec.Struct, forbid_unknown_fields=True):
    """`--data`, which is the body of `infer` over HTTP."""

    inputs: list[_DataInput]
    outputs: list[_DataOutput] = []
    parameters: Parameters = {}
    id: str = ""


async def find_grpc_target(address: BenchUrl, work: Workload) -> BenchTarget:
    method = address.path.removeprefix(_SERVICE).removeprefix("/")
    if method not in ("", _UNARY, _STREAM) or address.query:
        raise HandrailError(f"A grpc:// URL ends with its port, /{_UNARY} or /{_STREAM}.")
    config = await _find_config(address, work.model)
    method = method or (_STREAM if config.streams else _UNARY)
    streams = method == _STREAM
    protocol, client = ("gRPC stream", _StreamClient) if streams else ("gRPC unary", _GrpcClient)
    request = _plan_requests(config, work, streams)
    return BenchTarget(protocol, f"{address.origin}/{method}", config.name, request, partial(client, address))


async def _find_config(address: BenchUrl, name: str | None) -> TritonConfig:
    async with aclosing(_GrpcClient(address)) as client:
        if not name:
            if not (models := (await client.ask("RepositoryIndex", ready=True)).models):
                raise HandrailError("The server has no model that is ready.")
            name = models[0].name
        return read_config(to_plain((await client.ask("ModelConfig", name=name)).config))


def _plan_requests(config: TritonConfig, work: Workload, streams: bool) -> Callable[[int], bytes]:
    if work.data is not None:
        given = _given(config.name, work.data, streams)
        return lambda _: given
    made_up = SyntheticInputs(config, work, streams=streams)
    return lambda number: _encode(config.name, made_up.tensors(number), made_up.parameters(number), streams)


def _channel(address: BenchUrl) -> aio.Channel:
    target = f"dns:///{address.authority}"
    if address.scheme == "grpcs":
        return aio.secure_channel(target, _credentials(), _CHANNEL_OPTIONS)
    return aio.insecure_channel(target, _CHANNEL_OPTIONS)


@cache
def _credentials() -> ChannelCredentials:
    """The authorities that HTTPS trusts, so that SSL_CERT_FILE serves both."""
    file = ssl.get_default_verify_paths().cafile
    return ssl_channel_credentials(Path(file).read_bytes() if file else None)


def _given(model: str, data: bytes, streams: bool) -> bytes:
    try:
        given = msgspec.json.decode(data, type=_DataBody)
        tensors = [pack(one.name, one.datatype, one.shape, [*_flatten(one.data)]) for one in given.inputs]
        outputs = [{"name": one.name, "parameters": _typed(one.parameters)} for one in given.outputs]
        return _encode(model, tensors, given.parameters, streams, id=given.id, outputs=outputs)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise HandrailError(f"Over gRPC, --data is the JSON body of KServe's infer: {error}.") from error


def _flatten(values: list[Any]) -> Iterator[Any]:
    for value in values:
        yield from _flatten(value) if isinstance(value, list) else (value,)


def _encode(
    model: str, tensors: Sequence[Tensor], parameters: Parameters, streams: bool, **more: Any
) -> bytes:
    if streams:  # or else nothing marks the end of a decoupled model's answer
        parameters = parameters | {"triton_enable_empty_final_response": True}
    request: Message = _InferRequest(
        model_name=model,
        inputs=[{"name": one.name, "datatype": one.datatype, "shape": one.shape} for one in tensors],
        raw_input_contents=[one.data for one in tensors],
        parameters=_typed(parameters),
        **more,
    )
    return request.SerializeToString()


def _typed(parameters: Parameters) -> dict[str, object]:
    return {name: {_PARAMETER_FIELDS[type(value)]: value} for name, value in parameters.items()}


def _decode(name: str, data: Any) -> Any:
    try:
        return message_class(name).FromString(data)
    except DecodeError as error:
        raise RequestError("bad answer", f"it is not a {name}") from error


def _failure(code: StatusCode, details: str | None) -> RequestError:
    return RequestError(f"gRPC {code.name}", details or "")


def _take_counts(response: Any, sample: RequestSample) -> None:
    for index, output in enumerate(response.outputs[: len(response.raw_output_contents)]):
        if output.name in ("num_input_tokens", "num_output_tokens"):
            count = int.from_bytes(response.raw_output_contents[index][:4], "little")
            if output.name == "num_input_tokens":
                sample.prompt_tokens = count
            else:
                sample.output_tokens = count


def _holds_output(response: Any) -> bool:
    """A checkpoint's last response has counts, and no text."""
    if response.outputs and response.outputs[0].name == "text_output":
        return bool(response.raw_output_contents[:1] != [_NO_TEXT])
    return bool(response.outputs)


class _GrpcClient:
    def __init__(self, address: BenchUrl) -> None:
        self._channel: Any = _channel(address)
        self._metadata = address.metadata
        self._infer: Any = self._channel.unary_unary(f"{_SERVICE}/{_UNARY}")

    async def ask(self, method: str, **fields: object) -> Any:
        stub, request = self._channel.unary_unary(f"{_SERVICE}/{method}"), message_class(f"{method}Request")
        return _decode(f"{method}Response", await self._call(stub, request(**fields).SerializeToString()))

    async def send(self, request: bytes) -> RequestSample:
        sample = RequestSample()
        data = await self._call(self._infer, request)
        sample.ended_s = perf_counter()
        _take_counts(_decode("ModelInferResponse", data), sample)
        return sample

    async def aclose(self) -> None:
        await self._channel.close()

    async def _call(self, stub: Any, request: bytes) -> Any:
        try:
            return await stub(request, metadata=self._metadata)
        except aio.AioRpcError as error:
            raise _failure(error.code(), error.details()) from error


class _StreamClient(_GrpcClient):
    _stream: Any = None

    async def send(self, request: bytes) -> RequestSample:
        call = self._stream or self._channel.stream_stream(f"{_SERVICE}/{_STREAM}")(metadata=self._metadata)
        self._stream = None
        try:
            sample = await _exchange(call, request)
        except BaseException:
            call.cancel()  # the rest of this answer must not be taken for the next
            raise
        self._stream = call
        return sample


async def _exchange(call: Any, request: bytes) -> RequestSample:
    sample = RequestSample()
    with suppress(aio.AioRpcError, asyncio.InvalidStateError):  # the call has ended, and its status says why
        await call.write(request)
        while isinstance(data := await call.read(), bytes):
            sample.ended_s = perf_counter()
            message = _decode("ModelStreamInferResponse", data)
            if message.error_message:
                raise RequestError("error in the stream", message.error_message)
            response = message.infer_response
            _take_counts(response, sample)
            if _holds_output(response):
                sample.chunks_s.append(sample.ended_s)
            if response.parameters["triton_final_response"].bool_param:
                return sample
    if (code := await call.code()) is StatusCode.OK:
        raise RequestError("connection lost", "the stream closed before the answer was whole")
    raise _failure(code, await call.details())
