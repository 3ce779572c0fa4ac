"""The tensors that a model takes and gives, and the check of a request against them.

Every route into a tensor model passes through `admit` and `present`. Outputs are never checked or cast:
Triton passes on whatever type and shape a model produced, and working models rely on that.
A refusal opens with Triton's words, as clients match on them.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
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

SEQUENCE_SLOT = "triton_slot"  # a parameter that only the front can set, for a model with implicit state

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
    model_name: str = ""

    def admit(self, request: TensorRequest) -> TensorRequest:
        """Check a client's request. Returns it as the model is to see it, with its outputs spelled out."""
        inputs = request.inputs
        due_bytes = self.check_layout(request.output_names, *map(_layout_of, inputs))
        if request.parameters:
            _check_parameters(request.parameters)
        for tensor in inputs:
            if (size := due_bytes[tensor.name]) is not None and len(tensor.data) != size:
                raise HandrailError(
                    f"input byte size mismatch for input '{tensor.name}' for model '{self.model_name}'. "
                    f"Expected {size}, got {len(tensor.data)}"
                )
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
    def check_layout(self) -> Callable[..., dict[str, int | None]]:
        """A client mostly sends the same names and shapes again, so those that passed are remembered."""
        return lru_cache(maxsize=256)(self._check_new_layout)

    def _check_new_layout(self, output_names: tuple[str, ...], *inputs: _Layout) -> dict[str, int | None]:
        """Returns the bytes that each input must have, if its datatype tells."""
        given = [name for name, _, _ in inputs]
        self._check_names("output", output_names, self.outputs)
        self._check_count(given)
        self._check_names("input", given, self.inputs)
        due_bytes = {name: self._check_input(name, datatype, shape) for name, datatype, shape in inputs}
        if self.max_batch_size and inputs:
            self._check_batch({name: shape[0] for name, _, shape in inputs})
        return due_bytes

    def _check_names(self, role: str, names: Sequence[str], declared: Collection[str]) -> None:
        for name, count in Counter(names).items():
            if name not in declared:
                raise HandrailError(self._unexpected(role, name, declared))
            if count > 1:
                raise HandrailError(f"{role} '{name}' already exists in request")

    def _check_count(self, given: list[str]) -> None:
        required = [name for name, spec in self.inputs.items() if not spec.optional]
        missing = [name for name in required if name not in given]
        unknown = next((name for name in given if name not in self.inputs), None)
        has_wrong_count = not len(required) <= len(given) <= len(self.inputs)
        if not ((missing and unknown is None) or (has_wrong_count and unknown is not None)):
            return
        due = f"{len(required)} inputs"
        if len(required) < len(self.inputs):
            due = f"number of inputs between {len(required)} and {len(self.inputs)}"
        text = f"expected {due} but got {len(given)} inputs for model '{self.model_name}'. "
        if missing:
            text += (
                f"Got input(s) {_listed(map(repr, given))}, but missing required input(s) "
                f"{_listed(map(repr, missing))}. Please provide all required input(s). "
            )
        raise HandrailError(
            text.rstrip() if unknown is None else text + self._unexpected("input", unknown, self.inputs)
        )

    def _unexpected(self, role: str, name: str, declared: Collection[str]) -> str:
        known = ", ".join(declared) or "none"
        return f"unexpected inference {role} '{name}' for model '{self.model_name}'; it has: {known}."

    def _check_input(self, name: str, datatype: str, shape: tuple[int, ...]) -> int | None:
        spec = self.inputs[name]
        if datatype != spec.datatype:
            raise HandrailError(
                f"inference input '{name}' data-type is '{datatype}', "
                f"but model '{self.model_name}' expects '{spec.datatype}'"
            )
        if not _fits(shape, spec.shape):
            raise HandrailError(
                f"unexpected shape for input '{name}' for model '{self.model_name}'. "
                f"Expected {_listed(spec.shape)}, got {_listed(shape)}"
            )
        # With a zero in the shape, the byte count puts no bound on the other sizes.
        if math.prod(filter(None, shape)) > _MAX_SHAPE_PRODUCT:
            raise HandrailError(f"The input '{name}' has shape {list(shape)}, which is too large.")
        return None if datatype == BYTES else math.prod(shape) * ELEMENT_BYTES[datatype]

    def _check_batch(self, rows_by_input: dict[str, int]) -> None:
        (first, rows), *others = rows_by_input.items()
        for name, count in others:
            if count != rows:
                raise HandrailError(
                    f"input '{name}' batch size does not match other inputs for '{self.model_name}': "
                    f"it has {count}, and '{first}' has {rows}."
                )
        if not 1 <= rows <= self.max_batch_size:
            bound = f"<= {self.max_batch_size}" if rows else ">= 1"
            raise HandrailError(
                f"inference request batch-size must be {bound} for '{self.model_name}', not {rows}."
            )


def _listed(items: Iterable[object]) -> str:
    return f"[{','.join(map(str, items))}]"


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


def _fits(shape: tuple[int, ...], pattern: tuple[int, ...]) -> bool:
    return len(shape) == len(pattern) and all(
        size >= 0 and due in (size, ANY_SIZE) for size, due in zip(shape, pattern, strict=True)
    )


def _reshape(tensor: Tensor, source: tuple[int, ...], target: tuple[int, ...]) -> Tensor:
    if source == target or not _fits(tensor.shape, source):
        return tensor
    free_sizes = (size for size, due in zip(tensor.shape, source, strict=True) if due == ANY_SIZE)
    return replace(tensor, shape=tuple(next(free_sizes) if due == ANY_SIZE else due for due in target))
