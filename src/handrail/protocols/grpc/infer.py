"""ModelInferRequest and ModelInferResponse, to and from `core`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import TensorResult
from handrail.core.records import Buffer
from handrail.core.repository import TensorModel
from handrail.core.requests import Parameters, TensorRequest
from handrail.core.tensors import BYTES, Tensor, pack_strings
from handrail.protocols.http import printable
from handrail.protocols.kserve.classes import classify
from handrail.protocols.kserve.documents import signature_of
from handrail.protocols.kserve.headers import forward_headers
from handrail.protocols.kserve.values import pack_values

_EMPTY_FINAL = "triton_enable_empty_final_response"
_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    BYTES: "bytes_contents",
}
_MAX_RANK = 32
_MAX_ENTRIES = 2**14  # an empty one takes two bytes, so a message could hold millions


@dataclass(frozen=True, slots=True)
class Forwarding:
    """A call's metadata, and the pattern that chooses which of it becomes parameters."""

    headers: list[tuple[str, str]]
    pattern: re.Pattern[str]


@dataclass(frozen=True, slots=True)
class InferCall:
    request: TensorRequest
    class_counts: dict[str, int]
    wants_empty_final: bool


def parse_infer(
    message: Any, model: TensorModel, forwarding: Forwarding | None, *, takes_stream: bool
) -> InferCall:
    inputs, outputs = message.inputs, message.outputs
    if len(inputs) + len(outputs) > _MAX_ENTRIES:
        raise HandrailError(f"The request names more than {_MAX_ENTRIES:,} inputs and outputs.")
    for tensor in (*inputs, *outputs):
        if "shared_memory_region" in tensor.parameters:
            raise HandrailError("Handrail does not support shared_memory_region.", ErrorCode.UNSUPPORTED)
    parameters = read_parameters(message.parameters)
    if not isinstance(wants_empty_final := parameters.pop(_EMPTY_FINAL, False), bool):
        raise HandrailError(f"The parameter '{_EMPTY_FINAL}' must be a bool.")
    names = tuple(output.name for output in outputs)
    request = TensorRequest(_read_inputs(message), names, message.id, parameters, takes_stream)
    if forwarding:
        request = forward_headers(request, model.info, forwarding.headers, forwarding.pattern)
    return InferCall(request, _read_class_counts(outputs), wants_empty_final)


def render_infer(response: Any, model: TensorModel, call: InferCall, result: TensorResult) -> None:
    """Fills in a ModelInferResponse. To return one would copy its tensors again, into a stream's message."""
    response.raw_output_contents.extend(map(bytes, render_without_data(response, model, call, result)))


def render_without_data(
    response: Any, model: TensorModel, call: InferCall, result: TensorResult
) -> list[Buffer]:
    """Returns what belongs in raw_output_contents."""
    response.model_name = model.info.name
    response.model_version = str(model.info.version)
    response.id = call.request.request_id
    for name, value in result.parameters.items():
        _write_parameter(response.parameters[printable(name)], value)
    outputs = classify(result, call.class_counts, signature_of(model)).outputs
    for tensor in outputs:
        response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
    return [tensor.data for tensor in outputs]


def read_parameters(entries: Mapping[str, Any]) -> Parameters:
    parameters = {}
    for name in sorted(entries):  # protobuf's own order differs from run to run
        if not (field := entries[name].WhichOneof("parameter_choice")):
            raise HandrailError(f"The parameter '{name}' has no value.")
        parameters[name] = getattr(entries[name], field)
    return parameters


def _write_parameter(parameter: Any, value: str | int | float | bool) -> None:
    match value:
        case bool():
            parameter.bool_param = value
        case int() if -(2**63) <= value < 2**63:
            parameter.int64_param = value
        case int() if 0 <= value < 2**64:
            parameter.uint64_param = value
        case float():
            parameter.double_param = value
        case _:
            parameter.string_param = printable(str(value))


def _read_class_counts(outputs: Iterable[Any]) -> dict[str, int]:
    counts = {}
    for output in outputs:
        count = read_parameters(output.parameters).get("classification", 0)
        if type(count) is not int:
            raise HandrailError(f"The classification of '{output.name}' must be an int.")
        if count:
            counts[output.name] = count
    return counts


def _read_inputs(message: Any) -> tuple[Tensor, ...]:
    entries, blobs = message.inputs, message.raw_input_contents
    if not blobs:
        return tuple(map(_read_contents, entries))
    if len(blobs) != len(entries):
        raise HandrailError(f"The request has {len(entries)} inputs, but {len(blobs)} raw_input_contents.")
    for entry in entries:
        if entry.contents.ListFields():
            raise HandrailError(f"The input '{entry.name}' has contents, beside raw_input_contents.")
    pairs = zip(entries, blobs, strict=True)
    return tuple(Tensor(entry.name, entry.datatype, _read_shape(entry), blob) for entry, blob in pairs)


def _read_contents(entry: Any) -> Tensor:
    subject, shape = f"The input '{entry.name}' is {entry.datatype}", _read_shape(entry)
    if not (field := _CONTENTS_FIELDS.get(entry.datatype)):
        raise HandrailError(f"{subject}, which has no typed contents; send it in raw_input_contents.")
    for given, _ in entry.contents.ListFields():
        if given.name != field:
            raise HandrailError(f"{subject}, so its values belong in {field} and not in {given.name}.")
    values = getattr(entry.contents, field)[:]
    if entry.datatype == BYTES:
        return Tensor(entry.name, BYTES, shape, pack_strings(values))
    return pack_values(entry.name, entry.datatype, shape, values)


def _read_shape(entry: Any) -> tuple[int, ...]:
    if len(entry.shape) > _MAX_RANK:
        raise HandrailError(f"The input '{entry.name}' has more than {_MAX_RANK} dimensions.")
    shape = tuple(entry.shape)
    if any(size < 0 for size in shape):
        raise HandrailError(f"The input '{entry.name}' has a negative size in its shape {list(shape)}.")
    return shape
