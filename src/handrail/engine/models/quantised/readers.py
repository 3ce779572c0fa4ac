"""Entries of `LazyTensors` that can give more than floats: codes as they are, or one expert at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.engine.checkpoint_files import reader_of
from handrail.engine.ops.matrices import Matrix, as_floats


@dataclass(frozen=True, slots=True)
class QuantisedReader:
    read: Callable[[], Matrix]  # [outputs, inputs], even for a layer that transformers holds transposed

    def __call__(self) -> Tensor:
        return as_floats(self.read())


@dataclass(frozen=True, slots=True)
class ExpertsReader:
    """Called, it gives [experts, outputs, inputs], or [experts, inputs, outputs] if it `is_transposed`."""

    open: Callable[[], tuple[int, Callable[[int], Matrix]]]  # their number, and each as [outputs, inputs]
    is_transposed: bool = False

    def __call__(self) -> Tensor:
        count, read = self.open()
        experts = [as_floats(read(index)) for index in range(count)]
        if len(shapes := {tuple(one.shape) for one in experts}) > 1:
            raise HandrailError(f"A layer's experts have different shapes: {sorted(shapes)}.")
        stack = torch.stack(experts)
        return stack.mT.contiguous() if self.is_transposed else stack


def read_matrix(tensors: Mapping[str, Tensor], name: str) -> Matrix:
    """In four bits if it was stored so, and the kernels can hold its values. Raises KeyError."""
    reader = reader_of(tensors, name)
    return reader.read() if isinstance(reader, QuantisedReader) else reader()


def read_experts(tensors: Mapping[str, Tensor], name: str, *, transposed: bool) -> Callable[[int], Matrix]:
    """From an expert's index to its [outputs, inputs]. What the experts share is read once, when needed.

    transposed: the model holds them as [experts, inputs, outputs].
    """
    reader = reader_of(tensors, name)
    if isinstance(reader, ExpertsReader) and reader.is_transposed == transposed:
        opened = cache(reader.open)
        return lambda index: opened()[1](index)
    stack = cache(reader)

    def read(index: int) -> Tensor:
        expert = stack()[index]
        if index == len(stack()) - 1:  # or it would stay while the layer's other stack is read
            stack.cache_clear()
        return expert.T.contiguous() if transposed else expert

    return read
