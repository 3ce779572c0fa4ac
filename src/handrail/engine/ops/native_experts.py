"""Experts on our own CPU kernels, which sort the rows and share out the work of all the experts at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_Call = tuple[tuple[object, ...], ...]


@dataclass(frozen=True, slots=True)
class NativeGroupedProduct:
    run: Callable[[tuple[_Call, ...]], None]
    arguments: tuple[object, ...]  # as those of a linear layer
    experts: int
    outputs: int

    def __call__(self, rows: Tensor, chosen: Tensor, shares: Tensor | None) -> Tensor:
        call, result = self.describe(rows.numpy(), chosen.contiguous().numpy(), shares)
        self.run((call,))
        return torch.from_numpy(result)

    def describe(
        self, rows: np.ndarray, chosen: np.ndarray, shares: Tensor | None
    ) -> tuple[_Call, np.ndarray]:
        """With the array that will hold the result."""
        tokens, choices = chosen.shape
        pairs = np.empty((chosen.size, self.outputs), np.float32)
        mixed = np.empty((0 if shares is None else tokens, self.outputs), np.float32)
        factors = None if shares is None else shares.float().contiguous().numpy()
        routing = (self.experts, choices, 1 if len(rows) == chosen.size else choices, chosen, factors, mixed)
        return ((*self.arguments, rows, None, pairs), (), routing), pairs if shares is None else mixed


@dataclass(frozen=True, slots=True)
class FusedExperts:
    """One call, as the activation is the second product's prologue."""

    up: NativeGroupedProduct
    down: NativeGroupedProduct

    def __call__(self, rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        experts = chosen.contiguous().numpy()
        first, inner = self.up.describe(rows.numpy(), experts, None)
        second, result = self.down.describe(inner, experts, shares)
        self.up.run((first, second))
        return torch.from_numpy(result)
