"""The bodies of an infer call: a JSON document, which raw tensors may follow in the order it lists them."""

import math
import re
from collections import deque
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Annotated, Any

import msgspec
from starlette.responses import Response

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.limits import DEFAULT_LIMITS, MAX_LABEL_CHARACTERS
from handrail.core.model import ModelInfo
from handrail.core.requests import Parameters, TensorRequest
from handrail.core.signature import ANY_SIZE, Signature, TensorSpec
from handrail.core.tensors import BYTES, ELEMENT_BYTES, Tensor, pack_strings
from handrail.inputs.json_text import SLICE_BYTES
from handrail.protocols.http import PlainResponse
from handrail.protocols.kserve.json_text import encode_json, parse_document
from handrail.protocols.kserve.long_lists import LongList, cut_long_lists, take_list
from handrail.protocols.kserve.placements import TensorPlacement, TensorPlacements, read_placement
from handrail.protocols.kserve.values import encode_values, fill_gaps, pack_values

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"

_MANY_ELEMENTS = 2**16
_place_of = attrgetter(*(f"parameters.shared_memory_{key}" for key in ("region", "offset", "byte_size")))
_NOWHERE = {(None, None, None)}
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _TensorParameters(msgspec.Struct, frozen=True):
    shared_memory_region: str | None = None
    shared_memory_offset: _Size | None = None
    shared_memory_byte_size: _Size | None = None


class _InputParameters(_TensorParameters, frozen=True):
    binary_data_size: _Size | None = None


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=32)]
    data: list[Any] | None = None
    parameters: _InputParameters = _InputParameters()


class _OutputParameters(_TensorParameters, frozen=True):
    binary_data: bool | None = None
    classification: _Size = 0


class _RequestedOutput(msgspec.Struct):
    name: str
    parameters: _OutputParameters = _OutputParameters()


class InferBody(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_RequestedOutput] = msgspec.field(default_factory=list)
    id: str = ""
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)


class InferCall(msgspec.Struct, frozen=True):
    request: TensorRequest
    binary_by_default: bool
    binary_by_name: dict[str, bool] = {}  # the outputs that chose for themselves
    class_counts: dict[str, int] = {}
    placements: TensorPlacements | None = None

    def wants_binary(self, output: Tensor) -> bool:
        return self.binary_by_name.get(output.name, self.binary_by_default)


def count_json_bytes(body: bytes, json_length: bytes | None) -> int | None:
    """What the header says of the body. None: it is a raw binary request, with no JSON."""
    if json_length is None:
        return len(body)
    if not re.fullmatch(b"[0-9]{1,18}", json_length) or int(json_length) > len(body):
        raise HandrailError(f"{JSON_LENGTH_HEADER} must count the JSON's bytes, of {len(body)} in the body.")
    return int(json_length) or None


def parse_infer(
    body: bytes,
    json_bytes: int,
    max_depth: int = DEFAULT_LIMITS.max_json_depth,
    signature: Signature | None = None,
) -> InferCall:
    lists: dict[str, LongList] = {}
    if json_bytes <= SLICE_BYTES:
        document = parse_document(body[:json_bytes], InferBody, max_depth)
    else:
        outline, lists = cut_long_lists(body[:json_bytes], max_depth)
        document = parse_document(outline, InferBody, max_depth)
        layouts = [(entry.name, entry.datatype, entry.shape) for entry in document.inputs]
        names = tuple(output.name for output in document.outputs)
        check_labels([document.id, *names, *chain(*layouts), *chain(*document.parameters.items())])
        if signature:
            check_layout_early(signature, names, layouts)
    names, binary_by_name, class_counts = (
        _read_outputs(document.outputs) if document.outputs else ((), {}, {})
    )
    inputs, parameters = _read_inputs(document.inputs, body, json_bytes, lists), document.parameters
    for ignored in lists.values():
        deque(ignored, 0)  # it must still be JSON
    request = TensorRequest(inputs, names, document.id, parameters and check_parameters(parameters))
    is_binary = parameters.get("binary_data_output") is True
    return InferCall(request, is_binary, binary_by_name, class_counts, _read_placements(document))


def parse_raw(body: bytes, signature: Signature) -> InferCall:
    """The body is the model's one input, and a batch of one if the model batches."""
    if len(signature.inputs) != 1:
        raise HandrailError(
            f"A raw binary request ({JSON_LENGTH_HEADER}: 0) needs a model with one input; "
            f"this one has {len(signature.inputs)}."
        )
    (spec,) = signature.inputs.values()
    pattern = (1, *spec.shape[1:]) if signature.max_batch_size else spec.shape
    return InferCall(TensorRequest((_raw_tensor(body, spec, pattern),)), binary_by_default=True)


def check_labels(labels: Iterable[object]) -> None:
    """Unlike a tensor's data, these are copied, escaped and quoted whole on the event loop."""
    if (count := sum(len(label) for label in labels if isinstance(label, str))) > MAX_LABEL_CHARACTERS:
        found = f"The request's id, names and parameters have {count} characters"
        raise HandrailError(f"{found}; the limit is {MAX_LABEL_CHARACTERS}.")


def check_layout_early(
    signature: Signature, output_names: tuple[str, ...], layouts: list[tuple[str, str, tuple[int, ...]]]
) -> None:
    """Before seconds go into reading the values. The model checks any other request, and may allow more."""
    if any(math.prod(shape) > _MANY_ELEMENTS for _, _, shape in layouts):
        signature.check_layout(output_names, *layouts)


def check_parameters(parameters: dict[str, Any]) -> Parameters:
    for name, value in parameters.items():
        if not isinstance(value, str | int | float):
            raise HandrailError(f"The parameter '{name}' must be a string, a number or a boolean.")
    return parameters


def render_infer(info: ModelInfo, call: InferCall, result: TensorResult) -> Response:
    outputs, tail = [], []
    long_lists: list[list[bytes]] = []
    for tensor in result.outputs:
        output: dict[str, object] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if call.placements and (placement := call.placements.outputs.get(tensor.name)):
            output["parameters"] = placement.describe(tensor)
        elif call.wants_binary(tensor):
            output["parameters"] = {"binary_data_size": len(tensor.data)}
            tail.append(tensor.data)
        else:
            output["data"] = encode_values(tensor, long_lists)
        outputs.append(output)
    document = identify(info, call.request)
    if result.parameters:
        document["parameters"] = msgspec.Raw(encode_json(result.parameters))
    document["outputs"] = outputs
    head = msgspec.json.encode(document)
    if long_lists:
        head = fill_gaps(head, long_lists)
    if not tail:
        return PlainResponse(head, b"application/json")
    response = PlainResponse(b"".join([head, *tail]), b"application/octet-stream")
    response.headers[JSON_LENGTH_HEADER] = str(len(head))
    return response


def identify(info: ModelInfo, request: TensorRequest) -> dict[str, object]:
    """The keys that open every answer."""
    model: dict[str, object] = {"model_name": info.name, "model_version": str(info.version)}
    return {"id": msgspec.Raw(encode_json(request.request_id)), **model} if request.request_id else model


def _read_placements(document: InferBody) -> TensorPlacements | None:
    if _NOWHERE.issuperset(map(_place_of, document.inputs + document.outputs)):
        return None
    inputs = {at: place for at, entry in enumerate(document.inputs) if (place := _placement_of(entry))}
    outputs = {entry.name: place for entry in document.outputs if (place := _placement_of(entry))}
    return TensorPlacements(inputs, outputs)


def _placement_of(entry: _Input | _RequestedOutput) -> TensorPlacement | None:
    return read_placement(entry.name, msgspec.structs.asdict(entry.parameters))


def _read_outputs(entries: list[_RequestedOutput]) -> tuple[tuple[str, ...], dict[str, bool], dict[str, int]]:
    """Their names, and an InferCall's `binary_by_name` and `class_counts`."""
    names, binary_by_name, class_counts = [], {}, {}
    for entry in entries:
        names.append(entry.name)
        if entry.parameters.binary_data is not None:
            binary_by_name[entry.name] = entry.parameters.binary_data
        if entry.parameters.classification:
            class_counts[entry.name] = entry.parameters.classification
    return tuple(names), binary_by_name, class_counts


def _read_inputs(
    entries: list[_Input], body: bytes, start: int, lists: dict[str, LongList]
) -> tuple[Tensor, ...]:
    """The raw ones follow one another in the body, from `start`."""
    declared_bytes = 0
    for entry in entries:
        declared_bytes += entry.parameters.binary_data_size or 0
    if declared_bytes != (raw_bytes := len(body) - start):
        raise HandrailError(
            f"The inputs' binary_data_size comes to {declared_bytes} bytes, but {raw_bytes} follow the JSON."
        )
    tensors = []
    for entry in entries:
        size = entry.parameters.binary_data_size
        if entry.datatype != BYTES and entry.datatype not in ELEMENT_BYTES:
            known = ", ".join([*ELEMENT_BYTES, BYTES])
            raise HandrailError(
                f"The input '{entry.name}' has datatype '{entry.datatype}', which is none of {known}."
            )
        if entry.parameters.shared_memory_region is not None:
            if size is not None or entry.data is not None:
                raise HandrailError(f"The input '{entry.name}' has data, beside its shared_memory_region.")
            tensors.append(Tensor(entry.name, entry.datatype, entry.shape, b""))
        elif size is None and entry.data is not None:
            values = take_list(entry.data, lists) if lists else entry.data
            tensors.append(pack_values(entry.name, entry.datatype, entry.shape, values))
        elif size is not None and entry.data is None:
            tensors.append(
                Tensor(entry.name, entry.datatype, entry.shape, memoryview(body)[start : start + size])
            )
            start += size
        else:
            raise HandrailError(
                f"The input '{entry.name}' needs either 'data' or the parameter binary_data_size."
            )
    return tuple(tensors)


def _raw_tensor(body: bytes, spec: TensorSpec, pattern: tuple[int, ...]) -> Tensor:
    subject = f"A raw binary request cannot fill the input '{spec.name}' of shape {list(pattern)}"
    fixed_count = math.prod(size for size in pattern if size != ANY_SIZE)
    if spec.datatype == BYTES:
        if fixed_count != 1:
            raise HandrailError(f"{subject}: it is one BYTES element.")
        return Tensor(spec.name, BYTES, (1,) * len(pattern), pack_strings([body]))
    if pattern.count(ANY_SIZE) > 1:
        raise HandrailError(f"{subject}: only one size can be worked out from its length.")
    step_bytes = fixed_count * ELEMENT_BYTES[spec.datatype]
    free_size = len(body) // step_bytes if step_bytes else 0
    if free_size * step_bytes != len(body):
        raise HandrailError(f"{subject}: its {len(body)} bytes are not a multiple of {step_bytes}.")
    shape = tuple(free_size if size == ANY_SIZE else size for size in pattern)
    return Tensor(spec.name, spec.datatype, shape, body)
