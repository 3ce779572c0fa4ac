"""The tensors that a model takes and gives, and the check of a request against them.

Every route into a tensor model passes through `admit` and `present`. Outputs are never checked or cast:
Triton passes on whatever type and shape a model produced, and working models rely on that.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from operator import attrgetter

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

_Layout = tuple[str, str, tuple[int, ...]]  # an input's name, datatype and shape
_layout_of = attrgetter("name", "datatype", "shape")


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    datatype: str
    shape: tuple[int, ...]  # as clients see it, with the batch dimension
    model_shape: tuple[int, ...]  # as the model sees it; its free sizes are those of `shape`, in order
    optional: bool = False
    labels: tuple[str, ...] = ()  # of an output's classes


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    max_batch_size: int  # 0: tensors have no batch dimension

    def admit(self, request: TensorRequest) -> TensorRequest:
        """Check a client's request. Returns it as the model is to see it, with its outputs spelled out."""
        inputs = request.inputs
        due_bytes = self._check_layout(request.output_names, *map(_layout_of, inputs))
        if request.parameters:
            _check_parameters(request.parameters)
        for tensor in inputs:
            if (size := due_bytes[tensor.name]) is not None and len(tensor.data) != size:
                subject = f"The input '{tensor.name}' has {len(tensor.data)} bytes"
                raise HandrailError(f"{subject}; shape {list(tensor.shape)} needs {size}.")
        if self._reshapes:
            pairs = ((tensor, self.inputs[tensor.name]) for tensor in inputs)
            inputs = tuple(_reshape(tensor, spec.shape, spec.model_shape) for tensor, spec in pairs)
        names = request.output_names or tuple(self.outputs)
        return TensorRequest(inputs, names, request.request_id, request.parameters, request.takes_stream)

    def present(self, result: TensorResult) -> TensorResult:
        """A model's result as its client is to see it."""
        if not self._reshapes:
            return result
        pairs = ((tensor, self.outputs[tensor.name]) for tensor in result.outputs)
        outputs = tuple(_reshape(tensor, spec.model_shape, spec.shape) for tensor, spec in pairs)
        return replace(result, outputs=outputs)

    def count_rows(self, request: TensorRequest) -> int:
        """Of a request that has been admitted."""
        return request.inputs[0].shape[0] if self.max_batch_size and request.inputs else 1

    @cached_property
    def _reshapes(self) -> bool:
        return any(spec.shape != spec.model_shape for spec in (*self.inputs.values(), *self.outputs.values()))

    @cached_property
    def _check_layout(self) -> Callable[..., dict[str, int | None]]:
        """A client mostly sends the same names and shapes again, so those that passed are remembered."""
        return lru_cache(maxsize=256)(self._check_new_layout)

    def _check_new_layout(self, output_names: tuple[str, ...], *inputs: _Layout) -> dict[str, int | None]:
        """Returns the bytes that each input must have, if its datatype tells."""
        given = [name for name, _, _ in inputs]
        _check_names("input", given, self.inputs)
        _check_names("output", output_names, self.outputs)
        if missing := [name for name, spec in self.inputs.items() if not spec.optional and name not in given]:
            raise HandrailError(f"The request lacks a required input: {', '.join(missing)}.")
        due_bytes = {
            name: _check_input(self.inputs[name], datatype, shape) for name, datatype, shape in inputs
        }
        if self.max_batch_size and inputs:
            self._check_batch({name: shape[0] for name, _, shape in inputs})
        return due_bytes

    def _check_batch(self, rows_by_input: dict[str, int]) -> None:
        rows, *others = set(rows_by_input.values())
        if others:
            sizes = ", ".join(f"'{name}' has {count}" for name, count in rows_by_input.items())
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


def _check_input(spec: TensorSpec, datatype: str, shape: tuple[int, ...]) -> int | None:
    subject = f"The input '{spec.name}'"
    if datatype != spec.datatype:
        raise HandrailError(f"{subject} has datatype {datatype}; the model takes {spec.datatype}.")
    if not _fits(shape, spec.shape):
        raise HandrailError(f"{subject} has shape {list(shape)}; the model takes {list(spec.shape)}.")
    # With a zero in the shape, the byte count puts no bound on the other sizes.
    if math.prod(filter(None, shape)) > _MAX_SHAPE_PRODUCT:
        raise HandrailError(f"{subject} has shape {list(shape)}, which is too large.")
    return None if datatype == BYTES else math.prod(shape) * ELEMENT_BYTES[datatype]


def _fits(shape: tuple[int, ...], pattern: tuple[int, ...]) -> bool:
    return len(shape) == len(pattern) and all(
        size >= 0 and due in (size, ANY_SIZE) for size, due in zip(shape, pattern, strict=True)
    )


def _reshape(tensor: Tensor, source: tuple[int, ...], target: tuple[int, ...]) -> Tensor:
    if source == target or not _fits(tensor.shape, source):
        return tensor
    free_sizes = (size for size, due in zip(tensor.shape, source, strict=True) if due == ANY_SIZE)
    return replace(tensor, shape=tuple(next(free_sizes) if due == ANY_SIZE else due for due in target))
