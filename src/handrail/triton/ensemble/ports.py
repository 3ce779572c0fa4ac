"""The ends of a tensor's way through an ensemble, of which some have a batch dimension and some do not."""

from dataclasses import dataclass, replace

from handrail.core.signature import ANY_SIZE, Signature, TensorSpec
from handrail.core.tensors import Tensor


@dataclass(frozen=True, slots=True)
class TensorPort:
    datatype: str
    shape: tuple[int, ...]  # with the batch dimension, if there is one
    is_batched: bool

    def __str__(self) -> str:
        return f"{self.datatype} {list(self.shape)}"

    def agrees_with(self, other: "TensorPort") -> bool:
        """A model without batches may take a whole batch as one tensor, or else one row of it."""
        return self.datatype == other.datatype and (
            _may_match(self.shape, other.shape) or _may_match(self._row_shape, other._row_shape)
        )

    def fit(self, tensor: Tensor, *, is_batched: bool) -> Tensor:
        """Add or remove a batch dimension of 1 where only one end has batches. Nothing else is changed."""
        if self.is_batched and not is_batched and _may_match(tensor.shape, self._row_shape):
            return replace(tensor, shape=(1, *tensor.shape))
        is_one_row = is_batched and tensor.shape[:1] == (1,)
        if is_one_row and not self.is_batched and _may_match(tensor.shape[1:], self.shape):
            return replace(tensor, shape=tensor.shape[1:])
        return tensor

    @property
    def _row_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.is_batched else self.shape


def input_port(signature: Signature, name: str, *, from_inside: bool = False) -> TensorPort:
    return _port(signature, signature.inputs[name], from_inside)


def output_port(signature: Signature, name: str, *, from_inside: bool = False) -> TensorPort:
    return _port(signature, signature.outputs[name], from_inside)


def _port(signature: Signature, spec: TensorSpec, from_inside: bool) -> TensorPort:
    return TensorPort(
        spec.datatype, spec.model_shape if from_inside else spec.shape, signature.max_batch_size > 0
    )


def _may_match(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return len(first) == len(second) and all(
        one == other or ANY_SIZE in (one, other) for one, other in zip(first, second, strict=True)
    )
