"""The bodies of an infer call: a JSON document, which raw tensors may follow in the order it lists them."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import TensorResult
from handrail.core.json_input import parse_json
from handrail.core.model import ModelInfo
from handrail.core.requests import TensorRequest
from handrail.core.tensors import BYTES, ELEMENT_FORMATS, Tensor
from handrail.protocols.kserve.values import pack_values, unpack_values

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"

_T = TypeVar("_T")
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _InputParameters(msgspec.Struct, frozen=True):
    binary_data_size: _Size | None = None
    shared_memory_region: str | None = None


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=32)]
    data: list[Any] | None = None
    parameters: _InputParameters = _InputParameters()


class _OutputParameters(msgspec.Struct, frozen=True):
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _OutputParameters = _OutputParameters()


class _Document(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] = msgspec.field(default_factory=list)
    id: str = ""
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class InferCall:
    request: TensorRequest
    binary_by_default: bool
    binary_by_name: dict[str, bool]  # the outputs that chose for themselves


def parse_document(body: bytes, shape: type[_T]) -> _T:
    try:
        try:
            return msgspec.json.decode(body, type=shape)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            # The standard library is slower, but it reads NaN and it says where the JSON is broken.
            return msgspec.convert(parse_json(body, allow_nan=True), shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise HandrailError(f"The body is not a valid request: {error}.") from error


def parse_infer(body: bytes, json_length: str | None) -> InferCall:
    json_bytes = len(body) if json_length is None else _parse_json_length(json_length, len(body))
    document = parse_document(body[:json_bytes], _Document)
    _refuse_extensions(document)
    for name, value in document.parameters.items():
        if not isinstance(value, str | int | float):
            raise HandrailError(f"The parameter '{name}' must be a string, a number or a boolean.")
    inputs = _read_inputs(document.inputs, memoryview(body)[json_bytes:])
    names = tuple(output.name for output in document.outputs)
    choices = {output.name: output.parameters.binary_data for output in document.outputs}
    return InferCall(
        TensorRequest(inputs, names, document.id, document.parameters),
        binary_by_default=document.parameters.get("binary_data_output") is True,
        binary_by_name={name: binary for name, binary in choices.items() if binary is not None},
    )


def render_infer(info: ModelInfo, call: InferCall, result: TensorResult) -> Response:
    outputs, tail = [], []
    for tensor in result.outputs:
        output: dict[str, object] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if call.binary_by_name.get(tensor.name, call.binary_by_default):
            output["parameters"] = {"binary_data_size": len(tensor.data)}
            tail.append(tensor.data)
        else:
            output["data"] = unpack_values(tensor)
        outputs.append(output)
    document: dict[str, object] = {"id": call.request.request_id} if call.request.request_id else {}
    document |= {"model_name": info.name, "model_version": str(info.version)}
    if result.parameters:
        document["parameters"] = result.parameters
    head = _encode(document | {"outputs": outputs})
    if not tail:
        return Response(head, media_type="application/json")
    headers = {JSON_LENGTH_HEADER: str(len(head))}
    return Response(b"".join([head, *tail]), headers=headers, media_type="application/octet-stream")


def _encode(document: dict[str, object]) -> bytes:
    """msgspec is the faster, but it writes null for NaN and infinity, and refuses half a surrogate pair."""
    try:
        if b"null" not in (encoded := msgspec.json.encode(document)):
            return encoded
    except UnicodeEncodeError:
        pass
    return json.dumps(document, separators=(",", ":")).encode()


def _parse_json_length(text: str, body_bytes: int) -> int:
    if not re.fullmatch("[0-9]{1,18}", text) or int(text) > body_bytes:
        raise HandrailError(f"{JSON_LENGTH_HEADER} must count the JSON's bytes, of {body_bytes} in the body.")
    if int(text) == 0:
        message = f"Handrail does not support raw binary requests ({JSON_LENGTH_HEADER}: 0)."
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    return int(text)


def _refuse_extensions(document: _Document) -> None:
    tensors: list[_Input | _Output] = [*document.inputs, *document.outputs]
    if any(tensor.parameters.shared_memory_region is not None for tensor in tensors):
        raise HandrailError("Handrail does not support shared_memory_region.", ErrorCode.UNSUPPORTED)
    if any(output.parameters.classification for output in document.outputs):
        raise HandrailError("Handrail does not support classification outputs.", ErrorCode.UNSUPPORTED)


def _read_inputs(entries: list[_Input], tail: memoryview) -> tuple[Tensor, ...]:
    declared_bytes = sum(entry.parameters.binary_data_size or 0 for entry in entries)
    if declared_bytes != len(tail):
        raise HandrailError(
            f"The inputs' binary_data_size comes to {declared_bytes} bytes, but {len(tail)} follow the JSON."
        )
    tensors = []
    for entry in entries:
        subject, size = f"The input '{entry.name}'", entry.parameters.binary_data_size
        if entry.datatype != BYTES and entry.datatype not in ELEMENT_FORMATS:
            known = ", ".join([*ELEMENT_FORMATS, BYTES])
            raise HandrailError(f"{subject} has datatype '{entry.datatype}', which is none of {known}.")
        if size is None and entry.data is not None:
            tensors.append(pack_values(entry.name, entry.datatype, entry.shape, entry.data))
        elif size is not None and entry.data is None:
            tensors.append(Tensor(entry.name, entry.datatype, entry.shape, tail[:size]))
            tail = tail[size:]
        else:
            raise HandrailError(f"{subject} needs either 'data' or the parameter binary_data_size.")
    return tuple(tensors)
