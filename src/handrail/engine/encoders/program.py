"""A stack of layers as one list of tasks for the CPU kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from handrail.engine.encoders.attention import AttentionForm
from handrail.engine.encoders.layout import count_threads
from handrail.engine.models.lowering.program import StepProgram
from handrail.engine.models.lowering.stages import LinearStage, Rows, StepArguments, TaskQueue, as_tensor
from handrail.engine.ops.interface import Prologue, Role
from handrail.engine.ops.native import NativeOps
from handrail.engine.ops.native_attention import SequenceAttention, SequenceLayout
from handrail.engine.ops.native_linear import NativeLinear
from handrail.engine.ops.prologues import apply_prologue

_MOST_ROWS = 2048  # that have memory at once, unless one sequence has more
# A thread reads all the weights for each part, so parts grow with the threads that share the memory.
_PART_ROWS_PER_THREAD = 64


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
        layout, blocks = queue.arguments.attentions
        scratch = blocks[self.kernel.key_bytes, self.kernel.block_bytes]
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
        work = (
            one.stage for one in self.program.stages if isinstance(one.stage, ProductStage | SequenceStage)
        )
        attended = {own for own, following in pairwise(work) if isinstance(following, SequenceStage)}

        @cache
        def pack_product(own: ProductStage) -> LinearStage:
            role = Role.ENCODER_QKV if own in attended else Role.DECODER
            linear = self.ops.linear(torch.cat(own.weights), own.bias, own.prologue, role)
            return LinearStage(cast(NativeLinear, linear))

        stages = []
        for placed in self.program.stages:
            if isinstance(own := placed.stage, ProductStage):
                key = (
                    *((one.data_ptr(), one.shape, one.stride()) for one in own.weights),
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
        ends = _divide([one.length for one in sequences], _MOST_ROWS)
        return [rows for first, end in pairwise(ends) for rows in self._compute(sequences[first:end])]

    def _compute(self, sequences: Sequence[SequenceRows]) -> Sequence[Tensor]:
        given, lengths, key_counts = zip(*sequences, strict=True)
        inputs, layout = [*map(torch.cat, zip(*given, strict=True))], SequenceLayout.of(lengths, key_counts)
        threads = count_threads(self.ops.threads)
        parts = _divide(lengths, _PART_ROWS_PER_THREAD * max(threads, 2))
        starts = np.cumsum([0, *lengths], dtype=np.int32)[parts].tobytes()
        # Parts may be in different layers, so only attentions of one shape can share their blocks.
        shapes = {(one.kernel.key_bytes, one.kernel.block_bytes) for one in self.attentions}
        sizes = [len(layout.blocks) * block_bytes for _, block_bytes in shapes]
        row_bytes = self.program.row_floats * torch.float32.itemsize
        with self.ops.workspace.lend([sum(lengths) * row_bytes, *sizes]) as (memory, *blocks):
            attentions = layout, dict(zip(shapes, blocks, strict=True))
            arguments = StepArguments(None, inputs, attentions, None, (), {}, memory.cast("f"))
            result = self.program(lambda tasks: self.ops.run_on(threads, tasks, starts), arguments)
            return torch.from_numpy(result.numpy().copy()).split_with_sizes(lengths)


def _divide(lengths: Sequence[int], rows: int) -> list[int]:
    """The bounds of runs of sequences that have so many rows at least, as each run reads all the weights."""
    bounds, own, left = [0], 0, sum(lengths)
    for end, length in enumerate(lengths, 1):
        own, left = own + length, left - length
        if not left or (own >= rows and left >= rows / 2):
            bounds.append(end)
            own = 0
    return bounds
