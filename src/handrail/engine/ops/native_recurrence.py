"""Recurrent layers on our own CPU kernels: one call for all the spans of a step."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from handrail.engine.blocks import Span
from handrail.engine.ops.native_tasks import CONVOLUTION_TASK, SCAN_TASK, Arguments, RunTasks, Task
from handrail.engine.ops.recurrence import ScanInputs


class NativeRecurrence:
    def __init__(self, run: RunTasks, spans: Sequence[Span]) -> None:
        self._run = run
        rows = accumulate((span.length for span in spans), initial=0)
        layout = [(next(rows), one.length, one.source if one.start else -1, one.target) for one in spans]
        self._spans = np.array(layout, np.int32).data

    def convolve(
        self, states: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool
    ) -> Tensor:
        weights = weight.numpy(), None if bias is None else bias.numpy()
        return self.call(CONVOLUTION_TASK, (*weight.shape, silu, *weights), states, [rows], rows.shape)

    def scan(self, states: Tensor, inputs: ScanInputs, *, is_delta: bool) -> Tensor:
        sizes = *states.shape[1:], inputs.key.shape[1], inputs.log_decay.shape[2]
        return self.call(SCAN_TASK, (*sizes, is_delta), states, inputs, inputs.value.shape)

    def call(
        self, kind: int, fixed: Arguments, states: Tensor, sources: Sequence[Tensor], shape: torch.Size
    ) -> Tensor:
        """fixed: the arguments that are the same in every step. shape: of the result."""
        result, floats = np.empty(shape, np.float32), [one.float().contiguous().numpy() for one in sources]
        self._run((self.describe(kind, fixed, states, floats, result),))
        return torch.from_numpy(result)

    def describe(
        self, kind: int, fixed: Arguments, states: Tensor, sources: Sequence[object], result: object
    ) -> Task:
        return kind, (*fixed, *sources, self._spans, states.numpy(), result)
