"""The tensors that a model takes and gives, and the check of a request against them.

Every route into a tensor model passes through `admit` and `present`. Outputs are never checked or cast:
Triton passes on whatever type and shape a model produced, and working models rely on that.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.requests import Parameters, TensorRequest
from handrail.core.tensors import BYTES, ELEMENT_BYTES, Tensor

ANY_SIZE = -1

# Request parameters that address the server, with their types. A model's `parameters()` leaves them out.
RESERVED_PARAMETERS: dict[str, tuple[type, ...]] = {
    "sequence_id": (int, str),
    "sequence_start": (bool,),
    "sequence_end": (bool,),
    "priority": (int,),
    "timeout": (int,),
    "binary_data_output": (bool,),
}

_MAX_SHAPE_PRODUCT = 2**48


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    datatype: str
    shape: tuple[int, ...]  # as clients see it, with the batch dimension
    model_shape: tuple[int, ...]  # as the model sees it; its free sizes are those of `shape`, in order
    optional: bool = False
    labels: tuple[str, ...] = ()  # of an output's classes


@dataclass(frozen=True, slots=True)
class Signature:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    max_batch_size: int  # 0: tensors have no batch dimension

    def admit(self, request: TensorRequest) -> TensorRequest:
        """Check a client's request. Returns it as the model is to see it, with its outputs spelled out."""
        given = [tensor.name for tensor in request.inputs]
        _check_names("input", given, self.inputs)
        _check_names("output", request.output_names, self.outputs)
        if missing := [name for name, spec in self.inputs.items() if not spec.optional and name not in given]:
            raise HandrailError(f"The request lacks a required input: {', '.join(missing)}.")
        _check_parameters(request.parameters)
        inputs = tuple(_admit_input(tensor, self.inputs[tensor.name]) for tensor in request.inputs)
        if self.max_batch_size and inputs:
            self._check_batch(inputs)
        return replace(request, inputs=inputs, output_names=request.output_names or tuple(self.outputs))

    def present(self, result: TensorResult) -> TensorResult:
        """A model's result as its client is to see it."""
        pairs = ((tensor, self.outputs[tensor.name]) for tensor in result.outputs)
        outputs = tuple(_reshape(tensor, spec.model_shape, spec.shape) for tensor, spec in pairs)
        return replace(result, outputs=outputs)

    def count_rows(self, request: TensorRequest) -> int:
        """Of a request that has been admitted."""
        return request.inputs[0].shape[0] if self.max_batch_size and request.inputs else 1

    def _check_batch(self, inputs: Sequence[Tensor]) -> None:
        rows = inputs[0].shape[0]
        if any(tensor.shape[0] != rows for tensor in inputs):
            sizes = ", ".join(f"'{tensor.name}' has {tensor.shape[0]}" for tensor in inputs)
            raise HandrailError(f"All inputs must have one batch size, but {sizes}.")
        if not 1 <= rows <= self.max_batch_size:
            raise HandrailError(f"The batch size is {rows}; the model takes 1 to {self.max_batch_size}.")


def _check_names(role: str, names: Sequence[str], declared: Collection[str]) -> None:
    for name, count in Counter(names).items():
        if name not in declared:
            raise HandrailError(f"The model has no {role} '{name}'; it has: {', '.join(declared) or 'none'}.")
        if count > 1:
            raise HandrailError(f"The request names the {role} '{name}' {count} times.")


def _check_parameters(parameters: Parameters) -> None:
    for name, value in parameters.items():
        if name == "headers" or name.startswith("triton_"):
            raise HandrailError(f"The parameter name '{name}' is reserved.")
        types = RESERVED_PARAMETERS.get(name)
        if types and (type(value) not in types or (isinstance(value, int) and value < 0)):
            expected = " or ".join(
                "a non-negative int" if kind is int else f"a {kind.__name__}" for kind in types
            )
            raise HandrailError(f"The parameter '{name}' must be {expected}.")


def _admit_input(tensor: Tensor, spec: TensorSpec) -> Tensor:
    subject, shape = f"The input '{tensor.name}'", list(tensor.shape)
    if tensor.datatype != spec.datatype:
        raise HandrailError(f"{subject} has datatype {tensor.datatype}; the model takes {spec.datatype}.")
    if not _fits(tensor.shape, spec.shape):
        raise HandrailError(f"{subject} has shape {shape}; the model takes {list(spec.shape)}.")
    # With a zero in the shape, the byte count puts no bound on the other sizes.
    if math.prod(filter(None, shape)) > _MAX_SHAPE_PRODUCT:
        raise HandrailError(f"{subject} has shape {shape}, which is too large.")
    if tensor.datatype != BYTES:
        due_bytes = tensor.element_count * ELEMENT_BYTES[tensor.datatype]
        if len(tensor.data) != due_bytes:
            raise HandrailError(f"{subject} has {len(tensor.data)} bytes; shape {shape} needs {due_bytes}.")
    return _reshape(tensor, spec.shape, spec.model_shape)


def _fits(shape: tuple[int, ...], pattern: tuple[int, ...]) -> bool:
    return len(shape) == len(pattern) and all(
        size >= 0 and due in (size, ANY_SIZE) for size, due in zip(shape, pattern, strict=True)
    )


def _reshape(tensor: Tensor, source: tuple[int, ...], target: tuple[int, ...]) -> Tensor:
    if source == target or not _fits(tensor.shape, source):
        return tensor
    free_sizes = (size for size, due in zip(tensor.shape, source, strict=True) if due == ANY_SIZE)
    return replace(tensor, shape=tuple(next(free_sizes) if due == ANY_SIZE else due for due in target))
