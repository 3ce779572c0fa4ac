"""Experts on our own CPU kernels, which sort the rows and share out the work of all the experts at once."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from handrail.engine.ops.native_tasks import Arguments, RunTasks, Task, empty_floats

_Rows = np.ndarray | memoryview


@dataclass(frozen=True, slots=True)
class NativeGroupedProduct:
    run: RunTasks
    arguments: Arguments  # as those of a linear layer
    experts: int
    outputs: int

    def __call__(self, rows: Tensor, chosen: Tensor, shares: Tensor | None) -> Tensor:
        result = empty_floats(chosen.numel() if shares is None else len(chosen), self.outputs)
        factors = None if shares is None else shares.float().contiguous().numpy()
        self.run((self.describe(rows.numpy(), chosen.contiguous().numpy(), factors, result.numpy()),))
        return result

    def describe(self, rows: _Rows, chosen: np.ndarray, shares: _Rows | None, result: _Rows) -> Task:
        """The result has a row for each pair; with shares, one for each token."""
        choices = chosen.shape[1]
        spare = np.empty((0 if shares is None else chosen.size, self.outputs), np.float32)
        pairs, mixed = (result, spare) if shares is None else (spare, result)
        routing = (self.experts, choices, 1 if len(rows) == chosen.size else choices, chosen, shares, mixed)
        return (*self.arguments, rows, None, pairs), (), routing


@dataclass(frozen=True, slots=True)
class FusedExperts:
    """One call, as the activation is the second product's prologue."""

    up: NativeGroupedProduct
    down: NativeGroupedProduct

    def __call__(self, rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        result = empty_floats(len(chosen), self.down.outputs)
        routing = chosen.contiguous().numpy(), shares.float().contiguous().numpy()
        self.up.run(self.describe(rows.numpy(), *routing, result.numpy()))
        return result

    def describe(self, rows: _Rows, chosen: np.ndarray, shares: _Rows, result: _Rows) -> tuple[Task, Task]:
        inner = np.empty((chosen.size, self.up.outputs), np.float32)
        return self.up.describe(rows, chosen, None, inner), self.down.describe(inner, chosen, shares, result)
