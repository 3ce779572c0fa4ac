"""A stack of layers as one list of tasks for the CPU kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from handrail.engine.encoders.attention import AttentionForm
from handrail.engine.models.lowering.program import StepProgram
from handrail.engine.models.lowering.stages import LinearStage, Rows, StepArguments, TaskQueue, as_tensor
from handrail.engine.ops.interface import Prologue
from handrail.engine.ops.native import NativeLinear, NativeOps, SequenceAttention, SequenceLayout
from handrail.engine.ops.prologues import apply_prologue

# A step is computed in parts of about so many rows, so that what passes between tasks stays in the cache.
PART_ROWS = 512


class SequenceRows(NamedTuple):
    """What the layers are given for one sequence."""

    inputs: Sequence[Tensor]  # each [length, width]: the hidden states, and then such as rotary angles
    length: int
    key_count: int  # later rows are padding, which no row sees


@dataclass(frozen=True, slots=True, eq=False)
class ProductStage:
    """Linear layers over one input, before they are packed. It computes in torch, for the proof."""

    weights: tuple[Tensor, ...]
    bias: Tensor
    prologue: Prologue = None

    def __call__(self, queue: TaskQueue, result: Rows, rows: Rows, residual: Rows = None) -> None:
        queue.finish()
        prepared = apply_prologue(self.prologue, as_tensor(rows))
        product = torch.cat([functional.linear(prepared, one) for one in self.weights], dim=1) + self.bias
        as_tensor(result).copy_(product if residual is None else product + as_tensor(residual))


@dataclass(frozen=True, slots=True, eq=False)
class SequenceStage:
    form: AttentionForm
    kernel: SequenceAttention

    def __call__(self, queue: TaskQueue, result: Rows, qkv: Rows) -> None:
        layout, scratch = queue.arguments.attentions
        queue.tasks.append(self.kernel.describe(layout, scratch, qkv, result))


@dataclass(frozen=True)
class LayerProgram:
    ops: NativeOps
    program: StepProgram

    @cached_property
    def attentions(self) -> list[SequenceStage]:
        return [one.stage for one in self.program.stages if isinstance(one.stage, SequenceStage)]

    @property
    def width(self) -> int:
        return self.program.slots[self.program.result_slot][1]

    def pack(self) -> "LayerProgram":
        """With weights and attention in the format of the `Ops`, and no reference to the model's matrices."""
        known: dict[object, ProductStage] = {}  # ALBERT's layers all have the same matrices

        @cache
        def pack_product(own: ProductStage) -> LinearStage:
            linear = self.ops.linear(torch.cat(own.weights), own.bias, own.prologue)
            return LinearStage(cast(NativeLinear, linear))

        stages = []
        for placed in self.program.stages:
            if isinstance(own := placed.stage, ProductStage):
                key = (
                    *((one.data_ptr(), one.shape) for one in own.weights),
                    own.bias.numpy().tobytes(),
                    id(own.prologue),
                )
                own = pack_product(known.setdefault(key, own))
            elif isinstance(own, SequenceStage):
                heads, layer, causal = own.form
                own = replace(own, kernel=self.ops.sequence_attention(heads, layer, causal=causal))
            stages.append(placed._replace(stage=own))
        return LayerProgram(self.ops, replace(self.program, stages=stages))

    def __call__(self, sequences: Sequence[SequenceRows]) -> list[Tensor]:
        """[length, width] for each."""
        return [rows for part in _divide(sequences) for rows in self._compute(part)]

    def _compute(self, sequences: Sequence[SequenceRows]) -> Sequence[Tensor]:
        given, lengths, key_counts = zip(*sequences, strict=True)
        inputs, layout = [*map(torch.cat, zip(*given, strict=True))], SequenceLayout.of(lengths, key_counts)
        row_bytes = self.program.row_floats * torch.float32.itemsize
        block_bytes = max(one.kernel.block_bytes for one in self.attentions)
        sizes = sum(lengths) * row_bytes, len(layout.blocks) * block_bytes
        with self.ops.workspace.lend(sizes) as (memory, scratch):
            arguments = StepArguments(None, inputs, (layout, scratch), None, (), {}, memory.cast("f"))
            return self.program(self.ops.run_tasks, arguments).clone().split_with_sizes(lengths)


def _divide(sequences: Sequence[SequenceRows]) -> Iterator[Sequence[SequenceRows]]:
    """Into parts of about equal size, as a small one would read all the weights for a few rows."""
    total = sum(one.length for one in sequences)
    size, first, rows = total / max(round(total / PART_ROWS), 1), 0, 0
    for end, one in enumerate(sequences, 1):
        rows, total = rows + one.length, total - one.length
        if not total or (rows >= size and total >= size / 2):
            yield sequences[first:end]
            first, rows = end, 0
