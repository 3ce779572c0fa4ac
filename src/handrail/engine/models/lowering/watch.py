"""Runs a step through a model's modules, and shows a watcher each call of a kernel."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, cast

import torch
from torch import Tensor

from handrail.engine.blocks import Span, blocks_for
from handrail.engine.models.decoder import PackedBatch
from handrail.engine.models.lowering.stages import (
    AttentionStage,
    ExpertStage,
    LinearStage,
    LookUpStage,
    RecurrentStage,
    Stage,
)
from handrail.engine.models.modules.decoder import ModuleDecoder
from handrail.engine.models.modules.longrope import LongRope
from handrail.engine.models.modules.step import ModuleStep
from handrail.engine.ops.interface import Attention
from handrail.engine.ops.native_linear import NativeLinear
from handrail.engine.ops.native_recurrence import NativeRecurrence
from handrail.engine.ops.native_tasks import Arguments

# Takes the stage that would make the same call, its sources and a function that makes it. Gives the result.
Watcher = Callable[[Stage, Sequence[Tensor], Callable[[], Tensor]], Tensor]


def sample_batch(tokens: list[int], positions: list[int]) -> PackedBatch:
    """One span. Attention does not look at the positions, so they may be any."""
    span = Span(0, len(tokens), range(blocks_for(len(tokens))))
    return PackedBatch([span], tokens, positions, list(range(len(tokens))))


def run_watched(
    decoder: ModuleDecoder, batch: PackedBatch, inputs: Mapping[str, Tensor], watch: Watcher
) -> Tensor:
    def attend(number: int, attention: Attention, layer: int, qkv: Tensor) -> Tensor:
        return watch(AttentionStage(number, layer), [qkv], partial(attention, layer, qkv))

    def call(kernel: Any, *arguments: Any) -> Tensor:
        if isinstance(kernel, NativeLinear):
            return watch(LinearStage(kernel), arguments[:1], partial(kernel, *arguments))
        if isinstance(kernel, LongRope):
            return watch(LookUpStage(kernel), arguments[1:], partial(kernel, *arguments))
        return watch(ExpertStage(kernel), arguments, partial(kernel, *arguments))

    cache, states = decoder.make_caches(len(batch.spans[0].blocks), 1)
    attentions = [partial(attend, *pair) for pair in enumerate(cache.attentions(batch.spans))]
    if state_step := states.step(batch.spans):
        own = cast(NativeRecurrence, state_step.recurrence)
        state_step = state_step._replace(recurrence=_WatchedRecurrence(own, watch))
    return decoder.run_step(ModuleStep(batch, {}, cache.attend_with(attentions), state_step, call), inputs)


class _WatchedRecurrence(NativeRecurrence):
    def __init__(self, own: NativeRecurrence, watch: Watcher) -> None:
        self._own, self._watch, self._layers = own, watch, count()

    def call(
        self, kind: int, fixed: Arguments, states: Tensor, sources: Sequence[Tensor], shape: torch.Size
    ) -> Tensor:
        compute = partial(self._own.call, kind, fixed, states, sources, shape)
        return self._watch(RecurrentStage(next(self._layers), kind, fixed), sources, compute)
