"""The bodies of Triton's generate extension: flat objects, with a key for each tensor."""

import math
from typing import Any

import msgspec

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.limits import DEFAULT_LIMITS
from handrail.core.model import ModelInfo
from handrail.core.requests import TensorRequest
from handrail.core.signature import ANY_SIZE, Signature, TensorSpec
from handrail.core.tensors import Tensor
from handrail.protocols.http import Json, printable
from handrail.protocols.kserve.bodies import check_parameters, identify
from handrail.protocols.kserve.json_text import encode_json, parse_document
from handrail.protocols.kserve.values import encode_values, pack_values


def parse_generate(
    body: bytes, signature: Signature, max_depth: int = DEFAULT_LIMITS.max_json_depth
) -> TensorRequest:
    """A key that names an input, at the top or under `parameters`, is that input; others are parameters."""
    fields = parse_document(body, Json, max_depth)
    request_id = fields.get("id", "")
    if not isinstance(request_id, str) and "id" not in signature.inputs:
        raise HandrailError("The request's 'id' must be a string.")
    if isinstance(fields.get("parameters"), dict):
        nested = fields.pop("parameters")
        if repeated := sorted(fields.keys() & nested.keys() & signature.inputs.keys()):
            raise HandrailError(f"The request gives the input '{repeated[0]}' twice.")
        fields |= nested
    specs = signature.inputs
    return TensorRequest(
        inputs=tuple(_to_tensor(specs[key], value) for key, value in fields.items() if key in specs),
        request_id=request_id if isinstance(request_id, str) else "",
        parameters=check_parameters({key: value for key, value in fields.items() if key not in specs}),
        takes_stream=True,
    )


def render_generate(info: ModelInfo, request: TensorRequest, result: TensorResult) -> bytes:
    fields: dict[str, object] = {
        printable(name): msgspec.Raw(encode_json(value)) for name, value in result.parameters.items()
    }
    fields |= identify(info, request)
    for tensor in result.outputs:
        values = encode_values(tensor)
        fields[tensor.name] = msgspec.Raw(values[1:-1] if tensor.element_count == 1 else values)
    return msgspec.json.encode(dict(sorted(fields.items())))


def _to_tensor(spec: TensorSpec, value: Any) -> Tensor:
    values = value if isinstance(value, list) else [value]
    nesting = _nesting(values)
    # Nested lists state their own shape, short of the leading ones, such as the batch dimension.
    stated = (1,) * (len(spec.shape) - len(nesting)) + nesting
    shape = stated if len(nesting) > 1 else _spread(spec, len(values))
    return pack_values(spec.name, spec.datatype, shape, values)


def _nesting(values: Any) -> tuple[int, ...]:
    return (len(values), *_nesting(values[0] if values else None)) if isinstance(values, list) else ()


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
