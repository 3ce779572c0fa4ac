"""ModelInferRequest and ModelInferResponse, to and from `core`."""

import re
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.records import Buffer
from handrail.core.repository import TensorModel
from handrail.core.requests import Parameters, TensorRequest
from handrail.protocols.grpc.call import GrpcCall
from handrail.protocols.grpc.inputs import InferMessage, read_inputs
from handrail.protocols.grpc.wire import delimit
from handrail.protocols.http import printable
from handrail.protocols.kserve.classes import classify
from handrail.protocols.kserve.documents import signature_of
from handrail.protocols.kserve.headers import forward_headers
from handrail.protocols.kserve.placements import (
    SharedTensors,
    TensorPlacement,
    TensorPlacements,
    read_placement,
)
from handrail.protocols.kserve.regions import ClientRegions, SharedRegions
from handrail.protocols.offload import offload

_EMPTY_FINAL = "triton_enable_empty_final_response"
_RAW_OUTPUT_CONTENTS = 6  # the field's number
_MAX_ENTRIES = 2**14  # an empty one takes two bytes, so a message could hold millions


@dataclass(frozen=True, slots=True)
class Forwarding:
    """A call's metadata, and the pattern that chooses which of it becomes parameters."""

    headers: list[tuple[str, str]]
    pattern: re.Pattern[str]


class GrpcInferCall(msgspec.Struct, frozen=True):
    request: TensorRequest
    class_counts: dict[str, int]
    wants_empty_final: bool
    placements: TensorPlacements | None = None
    shared: SharedTensors | None = None  # once those have been read


def parse_infer(
    received: InferMessage, model: TensorModel, forwarding: Forwarding | None, *, takes_stream: bool
) -> Awaitable[GrpcInferCall]:
    return offload(received.parsed_bytes, _parse_infer, received, model, forwarding, takes_stream)


def _parse_infer(
    received: InferMessage, model: TensorModel, forwarding: Forwarding | None, takes_stream: bool
) -> GrpcInferCall:
    message = received.message
    inputs, outputs = message.inputs[: _MAX_ENTRIES + 1], message.outputs[: _MAX_ENTRIES + 1]
    if len(inputs) + len(outputs) > _MAX_ENTRIES:
        raise HandrailError(f"The request names more than {_MAX_ENTRIES:,} inputs and outputs.")
    shared_in = {at: place for at, entry in enumerate(inputs) if (place := _placement_of(entry))}
    shared_out = {entry.name: place for entry in outputs if (place := _placement_of(entry))}
    parameters = read_parameters(message.parameters)
    if not isinstance(wants_empty_final := parameters.pop(_EMPTY_FINAL, False), bool):
        raise HandrailError(f"The parameter '{_EMPTY_FINAL}' must be a bool.")
    names = tuple([output.name for output in outputs])
    tensors = read_inputs(received, inputs, shared_in)
    request = TensorRequest(tensors, names, message.id, parameters, takes_stream)
    if forwarding:
        request = forward_headers(request, model.info, forwarding.headers, forwarding.pattern)
    placements = TensorPlacements(shared_in, shared_out) if shared_in or shared_out else None
    return GrpcInferCall(request, _read_class_counts(outputs), wants_empty_final, placements)


def _placement_of(entry: Any) -> TensorPlacement | None:
    return read_placement(entry.name, read_parameters(given)) if (given := entry.parameters) else None


def regions_for(regions: SharedRegions, call: GrpcCall) -> ClientRegions:
    return regions.of_client(call.connection.client, call.request.headers.get)


async def read_shared(infer: GrpcInferCall, shared: SharedTensors) -> GrpcInferCall:
    return msgspec.structs.replace(infer, request=await shared.read_inputs(infer.request), shared=shared)


async def render_infer(
    response: Any, model: TensorModel, call: GrpcInferCall, result: TensorResult
) -> list[Buffer]:
    """Fills in a ModelInferResponse. Returns its raw_output_contents, encoded, which protobuf would copy."""
    if call.class_counts:
        size = sum(len(tensor.data) for tensor in result.outputs)
        result = await offload(size, classify, result, call.class_counts, signature_of(model))
    if call.shared:
        await call.shared.write_outputs(result)
    response.model_name = model.info.name
    response.model_version = str(model.info.version)
    response.id = call.request.request_id
    for name, value in result.parameters.items():
        _write_parameter(response.parameters[printable(name)], value)
    tail: list[Buffer] = []
    for tensor in result.outputs:
        output = response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        if call.placements and (placement := call.placements.outputs.get(tensor.name)):
            for name, value in placement.describe(tensor).items():
                _write_parameter(output.parameters[name], value)
            tail += delimit(_RAW_OUTPUT_CONTENTS, [])  # clients find the others' contents by position
        else:
            tail += delimit(_RAW_OUTPUT_CONTENTS, [tensor.data])
    return tail


def read_parameters(entries: Mapping[str, Any]) -> Parameters:
    parameters = {}
    for name in sorted(entries) if entries else ():  # protobuf's own order differs from run to run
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
