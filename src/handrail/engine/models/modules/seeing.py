"""The decoder of an image-text model.

It follows generate(): the tower's features are made once, and each step hands the model those of its rows as
`mm_encoder_outputs`, with their positions and token types. So the model itself puts them in their places.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor, nn

from handrail.engine.blocks import Span
from handrail.engine.models.checkpoint import WeightScope
from handrail.engine.models.decoder import PackedBatch
from handrail.engine.models.modules.attention import PAGED, ModuleKvCache
from handrail.engine.models.modules.decoder import ModuleDecoder
from handrail.engine.models.modules.features import split_features
from handrail.engine.models.modules.step import Attend, ModuleStep
from handrail.engine.models.modules.tower_layers import TOWER, fill_tower, find_tower_configs, own_weights
from handrail.engine.models.projection import Adapted
from handrail.engine.ops.devices import upload
from handrail.engine.ops.interface import Attention


class SeeingDecoder(ModuleDecoder):
    def __init__(self, model: Any, root: WeightScope) -> None:
        self.model = model
        self.image_token: int | None = getattr(model.config, "image_token_id", None)
        # The proof finds these two.
        self.form: Any = None  # of a picture's features
        self.both_ways: frozenset[int] = frozenset()  # the calls of attention in which a picture does so
        self._strays: tuple[Tensor, Tensor, Tensor] | None = None
        self._axes = _count_axes(model)
        self._tower_configs = find_tower_configs(model)
        fill_tower(model, root)
        super().__init__(model, root)
        self.calls = self._calls

    def describe_step(self, batch: PackedBatch) -> dict[str, Any]:
        inputs, self._strays = super().describe_step(batch), None
        if self._axes:  # for text too, so that all steps have one form
            inputs["position_ids"] = inputs["position_ids"].expand(self._axes, 1, -1)
        inputs |= {name: upload(one, self.ops.device) for name, one in _gather_layouts(batch).items()}
        if batch.pictures and batch.layouts:  # the proof for text plants embeddings with no layout
            table = self._gather_features(inputs["input_ids"][0], batch)
            inputs["mm_encoder_outputs"] = {"image": split_features(table, self.form)}
        return inputs

    def _gather_features(self, ids: Tensor, batch: PackedBatch) -> Tensor:
        """Videos pass as images, so that the features are one table in the order of the rows."""
        assert self.image_token is not None
        rows, table = map(torch.cat, zip(*batch.pictures, strict=True))
        is_filled = ids.index_fill_(0, rows, self.image_token) == self.image_token
        if int(is_filled.sum()) == len(rows):
            return table
        # The model has written a placeholder itself. That takes a line too, which gets its own embedding.
        table = table.new_zeros(len(ids), table.shape[1]).index_copy_(0, rows, table)[is_filled]
        is_stray = is_filled.index_fill(0, rows, False)
        self._strays = table, is_stray[is_filled], is_stray
        return table

    def open_attentions(self, cache: ModuleKvCache, batch: PackedBatch) -> list[Attention]:
        """The rows of a picture attend a second time, once all its keys are in the cache."""
        causal = super().open_attentions(cache, batch)
        if not (parts := list(_find_both_ways(batch))):
            return causal
        taken = [row for first, span in parts for row in range(first, first + span.length)]
        rows, numbers = upload(taken, self.ops.device), count()

        def join(first: Attention, again: Attention) -> Attention:
            def attend(layer: int, qkv: Tensor) -> Tensor:
                mixed = first(layer, qkv)
                if next(numbers) in self.both_ways:
                    mixed[rows] = again(layer, qkv[rows])
                return mixed

            return attend

        return list(map(join, causal, cache.attentions([span for _, span in parts], causal=False)))

    @contextmanager
    def running_tower(self, adapted: Adapted) -> Iterator[None]:
        for config in self._tower_configs:
            config._attn_implementation = TOWER
        step = ModuleStep(PackedBatch([], [], [], [], adapted), {}, None)
        with torch.inference_mode(), own_weights(self.model, adapted), self._slot.holding(step):
            yield

    def run_with(
        self, implementation: str, batch: PackedBatch, attend: Attend | None, inputs: Any = None
    ) -> Tensor:
        """For the proof. `inputs` take the place of those that the batch would give."""
        self._choose_attention(implementation)
        try:
            return self.run_step(ModuleStep(batch, {}, attend), inputs or self.describe_step(batch))
        finally:
            self._choose_attention(PAGED)

    def _insert_pictures(self, module: nn.Module, arguments: Any, hidden: Tensor) -> None:
        if not self._slot.step.batch.layouts:
            super()._insert_pictures(module, arguments, hidden)
        elif self._strays and hidden.shape[:-1] == (1, len(self._strays[2])):
            (table, lines, rows), self._strays = self._strays, None
            table[lines, : self.width] = hidden[0, rows]


def find_positions(model: Any, ids: Tensor, inputs: dict[str, Any]) -> Tensor:
    """[1, tokens] or [axes, 1, tokens], as generate() gives them to the model."""
    given = inputs | {"attention_mask": torch.ones_like(ids)}
    positions: Tensor = model._prepare_position_ids_for_generation(ids, given)
    return positions


def _count_axes(model: Any) -> int:
    """0: its positions have no such dimension."""
    positions = find_positions(model, torch.zeros(1, 3, dtype=torch.int64), {})
    return len(positions) if positions.dim() == 3 else 0


def _find_both_ways(batch: PackedBatch) -> Iterator[tuple[int, Span]]:
    """The parts of spans whose tokens attend to later ones, each with its first row."""
    for index, layout in batch.layouts.items():
        span = batch.spans[index]
        for run in layout.both_ways:
            if (start := max(run.start, span.start)) < min(run.stop, span.end):
                row = sum(one.length for one in batch.spans[:index]) + start - span.start
                yield row, Span(start, run.stop - start, span.blocks)


def _gather_layouts(batch: PackedBatch) -> dict[str, Tensor]:
    inputs: dict[str, Tensor] = {}
    firsts = list(accumulate((span.length for span in batch.spans), initial=0))
    for index, layout in batch.layouts.items():
        span, first, known = batch.spans[index], firsts[index], layout.positions
        for name, types in layout.token_types.items():
            if (own := types[span.start : span.end]).any():
                every = inputs.setdefault(name, types.new_zeros(1, firsts[-1]))
                every[0, first : first + len(own)] = own
        if "position_ids" not in inputs:
            usual = torch.tensor(batch.positions, dtype=known.dtype)
            inputs["position_ids"] = usual.repeat(*known.shape[:-1], 1, 1)
        places = torch.arange(span.start, span.end)
        inside = places.clamp(max=known.shape[-1] - 1)
        inputs["position_ids"][..., 0, first : first + span.length] = known[..., inside] + (places - inside)
    return inputs
