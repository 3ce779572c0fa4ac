"""A step of transformers' modules as a function of rows, which a GPU replays as a graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from handrail.engine.blocks import Span
from handrail.engine.models.decoder import PackedBatch
from handrail.engine.models.modules.attention import ModuleKvCache
from handrail.engine.models.modules.step import ModuleStep, StateStep, by_row, forms_of
from handrail.engine.models.projection import gather_updates
from handrail.engine.ops.devices import take_rows
from handrail.engine.ops.interface import CAPTURED_ROWS, Attention, Linear, Ops, RowFunction, Updates


class CapturedStep:
    """A graph cannot know which rows are wanted, so it computes the logits of all."""

    def __init__(
        self,
        describe: Callable[[PackedBatch], Mapping[str, Tensor]],
        run: Callable[[ModuleStep, Mapping[str, Tensor]], Tensor],
        cache: ModuleKvCache,
    ) -> None:
        self._describe, self._run, self._cache = describe, run, cache
        self._replay: RowFunction | None = None

    def capture(self, ops: Ops, linears: Sequence[Linear], obstacle: str) -> None:
        """obstacle: what the model needs of the host in every step, if that is known."""
        example = _blank_batch(1)
        inputs = self._describe(example)
        self._forms, self._types = forms_of(inputs), [one.dtype for one in inputs.values()]
        self._adaptable = set(linears)
        compute, rows = self._compute, [by_row(one) for one in inputs.values()]
        replay = ops.capture(compute, rows, self._cache.attentions(example.spans), linears, obstacle)
        self._replay = None if replay is compute else replay

    def __call__(
        self, batch: PackedBatch, attentions: Sequence[Attention], states: StateStep | None
    ) -> Iterator[Tensor] | None:
        if self._replay is None or batch.pictures or len(batch.tokens) > CAPTURED_ROWS:
            return None
        updates = gather_updates(batch.adapted, len(batch.tokens))
        has_tables = any(one.adapter.embeddings or one.adapter.output for one in batch.adapted)
        if has_tables or not updates.keys() <= self._adaptable:
            return None
        inputs = self._describe(batch)
        if forms_of(inputs) != self._forms or [one.dtype for one in inputs.values()] != self._types:
            return None
        logits = self._replay([by_row(inputs[name]) for name in self._forms], attentions, updates)
        return iter(take_rows(logits, batch.wanted).unbind())

    def _compute(self, rows: Sequence[Tensor], attentions: Sequence[Attention], updates: Updates) -> Tensor:
        count = len(rows[0])

        def call(layer: Any, hidden: Tensor, *others: Any) -> Tensor:
            if len(hidden) != count:  # a graph would take its rows for tokens
                self._adaptable.discard(layer)
            result: Tensor = layer(hidden, *others)
            return result

        forms = self._forms.items()
        inputs = {name: one.T.reshape(*form, count) for (name, form), one in zip(forms, rows, strict=True)}
        step = ModuleStep(_blank_batch(count), updates, self._cache.attend_with(attentions), call=call)
        return self._run(step, inputs)


def _blank_batch(count: int) -> PackedBatch:
    return PackedBatch([Span(0, count, [0])], [0] * count, [0] * count, list(range(count)))
