"""The bodies of Triton's generate extension: flat objects, with a key for each tensor."""

import math
from itertools import chain

import msgspec

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.limits import DEFAULT_LIMITS
from handrail.core.model import ModelInfo
from handrail.core.requests import TensorRequest
from handrail.core.signature import ANY_SIZE, Signature, TensorSpec
from handrail.inputs.json_text import SLICE_BYTES
from handrail.protocols.http import Json, printable
from handrail.protocols.kserve.bodies import check_labels, check_layout_early, check_parameters, identify
from handrail.protocols.kserve.json_text import encode_json, parse_document
from handrail.protocols.kserve.long_lists import Values, cut_long_lists, measure_nesting, take_list
from handrail.protocols.kserve.values import encode_values, fill_gaps, pack_values


def parse_generate(
    body: bytes, signature: Signature, max_depth: int = DEFAULT_LIMITS.max_json_depth
) -> TensorRequest:
    """A key that names an input, at the top or under `parameters`, is that input; others are parameters."""
    outline, lists = cut_long_lists(body, max_depth) if len(body) > SLICE_BYTES else (body, {})
    fields = parse_document(outline, Json, max_depth)
    request_id = fields.get("id", "")
    if not isinstance(request_id, str) and "id" not in signature.inputs:
        raise HandrailError("The request's 'id' must be a string.")
    if isinstance(fields.get("parameters"), dict):
        nested = fields.pop("parameters")
        if repeated := sorted(fields.keys() & nested.keys() & signature.inputs.keys()):
            raise HandrailError(f"The request gives the input '{repeated[0]}' twice.")
        fields |= nested
    specs = signature.inputs
    parameters = check_parameters({key: value for key, value in fields.items() if key not in specs})
    given = {
        key: take_list(value, lists) if isinstance(value, list) else [value]
        for key, value in fields.items()
        if key in specs
    }
    layouts = [(key, specs[key].datatype, _shape_of(specs[key], values)) for key, values in given.items()]
    if len(body) > SLICE_BYTES:
        check_labels([request_id, *chain(*parameters.items())])
        check_layout_early(signature, (), layouts)
    inputs = tuple(pack_values(key, datatype, shape, given[key]) for key, datatype, shape in layouts)
    request_id = request_id if isinstance(request_id, str) else ""
    return TensorRequest(inputs, (), request_id, parameters, takes_stream=True)


def render_generate(info: ModelInfo, request: TensorRequest, result: TensorResult) -> bytes:
    fields: dict[str, object] = {
        printable(name): msgspec.Raw(encode_json(value)) for name, value in result.parameters.items()
    }
    fields |= identify(info, request)
    long_lists: list[list[bytes]] = []
    for tensor in sorted(result.outputs, key=lambda tensor: tensor.name):  # the order of their gaps
        values = encode_values(tensor, long_lists)
        fields[tensor.name] = _only_element(values) if tensor.element_count == 1 else values
    document = msgspec.json.encode(dict(sorted(fields.items())))
    return fill_gaps(document, long_lists) if long_lists else document


def _only_element(values: msgspec.Raw | list[str]) -> msgspec.Raw | str:
    return values[0] if isinstance(values, list) else msgspec.Raw(memoryview(values)[1:-1])


def _shape_of(spec: TensorSpec, values: Values) -> tuple[int, ...]:
    nesting = measure_nesting(values)
    # Nested lists state their own shape, short of the leading ones, such as the batch dimension.
    stated = (1,) * (len(spec.shape) - len(nesting)) + nesting
    return stated if len(nesting) > 1 else _spread(spec, nesting[0])


def _spread(spec: TensorSpec, count: int) -> tuple[int, ...]:
    """The last free size takes what the fixed ones leave, and any other free size is 1."""
    shape = [1 if size == ANY_SIZE else size for size in spec.shape]
    free_axes = [axis for axis, size in enumerate(spec.shape) if size == ANY_SIZE]
    if free_axes and (fixed_count := math.prod(shape)):
        shape[free_axes[-1]] = count // fixed_count
    if math.prod(shape) != count:
        message = f"The input '{spec.name}' has {count} values, which do not fill shape {list(spec.shape)}."
        raise HandrailError(message)
    return tuple(shape)
