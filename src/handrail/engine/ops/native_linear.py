"""Linear layers on our own CPU kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from handrail.engine.ops.interface import (
    Activation,
    LayerNorm,
    LowRankPart,
    Norm,
    Prologue,
    RmsNorm,
    RowUpdate,
)
from handrail.engine.ops.memory import Arena
from handrail.engine.ops.native_tasks import Arguments, RunTasks, Task, empty_floats, float_view, view
from handrail.engine.ops.packing import PackedMatrix, pack_update

_ACTIVATION_NUMBERS = {
    Activation.GELU_TANH: 3,
    Activation.SILU_GATE: 4,
    Activation.GELU: 5,
    Activation.QUICK_GELU: 6,
    Activation.RELU: 7,
    Activation.SILU: 8,
    Activation.GELU_TANH_GATE: 9,
}


@dataclass(frozen=True, slots=True, eq=False)
class NativeLinear:
    run: RunTasks
    update_arena: Arena
    rounds_updates: bool  # to bfloat16, whose error is far below that of weights in 8 bits or fewer
    arguments: Arguments
    inputs: int
    outputs: int
    before_next_product: list[Callable[[Tensor], None]]  # each is given the rows, once

    def __call__(
        self, rows: Tensor, residual: Tensor | None = None, updates: Sequence[RowUpdate] = ()
    ) -> Tensor:
        while self.before_next_product:
            self.before_next_product.pop()(rows)
        result = empty_floats(len(rows), self.outputs)
        added = None if residual is None else residual.numpy()
        self.run((self.describe(rows.numpy(), added, result.numpy(), updates),))
        return result

    def describe(
        self, source: object, residual: object, result: object, updates: Sequence[RowUpdate]
    ) -> Task:
        return (*self.arguments, source, residual, result), tuple(updates)

    def prepare_update(
        self, parts: Sequence[LowRankPart], affine: Tensor | None = None, norm: Norm | None = None
    ) -> object:
        """A step of a few rows takes as long as its bytes do to read, so they are halved if they can be."""
        table, *matrices = pack_update(parts, self.inputs)
        is_bfloat16 = self.rounds_updates or all(torch.equal(one.bfloat16().float(), one) for one in matrices)
        if is_bfloat16:
            matrices = [one.bfloat16().view(torch.int16) for one in matrices]
        packed = map(self.update_arena.copy, (table, *matrices))
        return (*packed, float_view(affine), *_describe_prologue(norm)[2:], is_bfloat16)


def describe_product(
    packed: PackedMatrix, inputs: int, outputs: int, bias: Tensor | None, prologue: Prologue
) -> Arguments:
    matrix = packed.format, inputs, outputs, view(packed.data), float_view(packed.levels)
    return *matrix, float_view(bias), *_describe_prologue(prologue)


def _describe_prologue(prologue: Prologue) -> tuple[int, float, memoryview | None, memoryview | None]:
    """The number of the `Prologue` in kernels/kernels.h, then the norm's epsilon, weight and bias."""
    match prologue:
        case None:
            return 0, 0.0, None, None
        case RmsNorm(weight, epsilon):
            return 1, epsilon, float_view(weight), None
        case LayerNorm(weight, bias, epsilon):
            return 2, epsilon, float_view(weight), float_view(bias)
        case Activation():
            return _ACTIVATION_NUMBERS[prologue], 0.0, None, None
