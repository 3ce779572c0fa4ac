"""Recurrent layers on our own CPU kernels: one call for all the spans of a step."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from handrail.engine.blocks import Span
from handrail.engine.ops.recurrence import ScanInputs

_CONVOLUTION, _SCAN = 2, 3  # `TaskKind` in kernels/kernels.h


class NativeRecurrence:
    def __init__(self, run: Callable[[Any], None], spans: Sequence[Span]) -> None:
        self._run = run
        rows = accumulate((span.length for span in spans), initial=0)
        layout = [(next(rows), one.length, one.source if one.start else -1, one.target) for one in spans]
        self._spans = np.array(layout, np.int32).data

    def convolve(
        self, states: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool
    ) -> Tensor:
        weights = weight.numpy(), None if bias is None else bias.numpy()
        return self._call(_CONVOLUTION, states, rows.shape, *weight.shape, silu, *weights, _floats(rows))

    def scan(self, states: Tensor, inputs: ScanInputs, *, is_delta: bool) -> Tensor:
        sizes = *states.shape[1:], inputs.key.shape[1], inputs.log_decay.shape[2]
        return self._call(_SCAN, states, inputs.value.shape, *sizes, is_delta, *map(_floats, inputs))

    def _call(self, kind: int, states: Tensor, shape: torch.Size, *arguments: object) -> Tensor:
        result = np.empty(shape, np.float32)
        self._run(((kind, (*arguments, self._spans, states.numpy(), result)),))
        return torch.from_numpy(result)


def _floats(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.float().contiguous().numpy()
