"""The decoder that is a model's own modules. A step passes through them as one sequence of packed rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from handrail.engine.blocks import Span
from handrail.engine.models.checkpoint import WeightScope
from handrail.engine.models.context import TRAINED_LENGTH, count_context
from handrail.engine.models.decoder import Decoder, Forward, PackedBatch
from handrail.engine.models.modules import tree
from handrail.engine.models.modules.attention import (
    PAGED,
    TRACED,
    AttentionCall,
    ModuleKvCache,
    trace_attention,
)
from handrail.engine.models.modules.cache import EmptyCache, check_cached_windows
from handrail.engine.models.modules.captured import CapturedStep
from handrail.engine.models.modules.layers import HeldWeight, hold_weight
from handrail.engine.models.modules.longrope import exchange_longrope
from handrail.engine.models.modules.recurrent import ModuleStates, Shape, exchange_recurrences, trace_states
from handrail.engine.models.modules.stacks import counting_routed, exchange_stacks
from handrail.engine.models.modules.step import Attend, ModuleStep, StateStep, StepSlot
from handrail.engine.models.projection import among_rows, gather_updates
from handrail.engine.ops.devices import take_rows, upload
from handrail.engine.ops.interface import Attention

_IMPOSSIBLE = -1e4  # a logit; JSON has no infinity
# A step that is lowered or captured. It gives None for a batch that it cannot compute.
_FastPath = Callable[[PackedBatch, Sequence[Attention], StateStep | None], Iterator[Tensor] | None]


class _OutputLayer(nn.Module):
    """Computes the wanted rows only. What a model does to its logits afterwards, it does to each alike."""

    def __init__(self, decoder: Decoder, slot: StepSlot, weight: HeldWeight) -> None:
        super().__init__()
        self._logits_by_row, self._slot, self.weight = decoder.logits_by_row, slot, weight
        self.widths: list[int] = []  # of the last step's rows; an adapter's vocabulary may have another size

    def forward(self, hidden: Tensor) -> Tensor:
        batch = self._slot.step.batch
        rows = (
            take_rows(hidden.reshape(len(batch.tokens), -1), batch.wanted).to(self.weight.dtype).contiguous()
        )
        logits = self._logits_by_row(rows, among_rows(batch.adapted, batch.wanted)) if batch.wanted else []
        self.widths = [len(row) for row in logits]
        if not logits:
            return rows.new_zeros(1, 0, self.weight.shape[0])
        most = max(self.widths)
        return torch.stack(
            [row if len(row) == most else functional.pad(row, (0, most - len(row))) for row in logits]
        )[None]


class ModuleDecoder(Decoder):
    description = "transformers' modules"
    is_batch_invariant = False  # torch's own operations make no such promise

    def __init__(self, model: Any, root: WeightScope) -> None:
        ops, table = root.ops, model.get_input_embeddings()
        name, like = tree.name_of(model, table), ops.place(torch.empty(0))
        embeddings = root.read(f"{name}.weight", *table.weight.shape).to(ops.device)
        output, is_tied = tree.read_output_layer(model, root, embeddings)
        super().__init__(ops, name, embeddings, output, is_tied=is_tied)
        self.context_tokens = count_context(model.config, getattr(model.config, TRAINED_LENGTH, None))
        others = (one for one in model.modules() if isinstance(one, nn.Embedding) and one is not table)
        self.has_other_tables = any(one.num_embeddings == len(embeddings) for one in others)
        self.short_tokens = exchange_longrope(model)
        self.length_cache: EmptyCache | None = None
        self.lowered: _FastPath | None = None
        self._model, self._slot, self.table = model, StepSlot(), table
        layer = model.get_output_embeddings()
        self.head = _OutputLayer(self, self._slot, HeldWeight(layer.weight.shape, like))
        if type(layer) is nn.Linear:
            model.set_submodule(self.output_layer, self.head)
        else:  # a subclass keeps its code
            hold_weight(layer, HeldWeight(layer.weight.shape, like, multiply=self.head))
        hold_weight(table, HeldWeight(embeddings.shape, like, self._look_up))
        table.register_forward_hook(self._insert_pictures)
        exchange_recurrences(model)
        stacks = exchange_stacks(model, root)
        tree.fill_modules(model, root)
        self._slot.attach(model)
        self._linears = list(
            {one.linear: None for one in root.inventory.projections.values() if one is not output}
        )
        self._calls: list[AttentionCall] = []
        self.state_shapes: list[Shape] = []
        states = trace_states(self.state_shapes, ops, [Span(0, 3, ())])
        with counting_routed(model, stacks, root):
            self._run_alone([0, 0, 0], TRACED, trace_attention(self._calls, self.context_tokens), states)
        self.state_bytes = sum(map(prod, self.state_shapes)) * torch.float32.itemsize
        reaches = [call.layer.window or call.chunk for call in self._calls]
        check_cached_windows(model.config, reaches, self.context_tokens)
        # A model that keeps nothing still needs its blocks counted.
        owners = {call.owner for call in self._calls}
        self.token_bytes = max(sum(ops.token_bytes(self._calls[one].heads) for one in owners), 1)

    def start(self, block_count: int, step_tokens: int, state_count: int = 1) -> Forward:
        cache, states = self.make_caches(block_count, state_count)
        fast_path = self.lowered
        if step_tokens and fast_path is None:
            fast_path = captured = CapturedStep(self.describe_step, self.run_step, cache)
            captured.capture(self.ops, self._linears, self._find_obstacle())
        return partial(self._forward, cache, states, fast_path)

    def call_each_layer(self, batch: PackedBatch) -> None:
        blocks = sum(len(span.blocks) for span in batch.spans)
        self._forward(*self.make_caches(blocks, len(batch.spans)), None, batch)

    def make_caches(self, block_count: int, state_count: int) -> tuple[ModuleKvCache, ModuleStates]:
        states = ModuleStates(self.ops, self.state_shapes, state_count)
        return ModuleKvCache(self.ops, self._calls, block_count), states

    def open_attentions(self, cache: ModuleKvCache, batch: PackedBatch) -> list[Attention]:
        return cache.attentions(batch.spans)

    def describe_step(self, batch: PackedBatch) -> dict[str, Any]:
        """The model's arguments. The last axis of each is that of the rows."""
        positions = upload(batch.positions, self.ops.device)
        return {"input_ids": self.upload_tokens(batch)[None], "position_ids": positions[None]}

    @torch.inference_mode()
    def run_step(self, step: ModuleStep, inputs: Mapping[str, Any]) -> Tensor:
        with self._slot.holding(step):
            logits: Tensor = self._model(**inputs, use_cache=False, return_dict=True).logits[0].float()
        return logits

    def embed_step(self, batch: PackedBatch, ids: Tensor) -> Tensor:
        """Through the model's own module, which may scale them."""
        with self._slot.holding(ModuleStep(batch, {}, None)):
            hidden: Tensor = self.table(ids)
        return hidden

    def score_plainly(self, tokens: list[int]) -> Tensor:
        """[tokens, vocabulary], with transformers' own attention."""
        return self._run_alone(tokens, "eager", None)

    def reads_cache_length(self) -> bool:
        """Whether the logits change with it, though the positions are given."""
        near, far = EmptyCache(config=self._model.config), EmptyCache(config=self._model.config)
        far.length = self.context_tokens - 3
        logits = self._run_alone([3, 4, 5], "eager", None, cache=near)
        return near.was_asked and not torch.equal(
            logits, self._run_alone([3, 4, 5], "eager", None, cache=far)
        )

    def tell_cache_length(self) -> None:
        """In every step from now on."""
        self.length_cache, self.counts_padding = EmptyCache(config=self._model.config), True

    def _find_obstacle(self) -> str:
        """To a graph: what each step would plan on the host."""
        if self.state_shapes:
            return "the model has recurrent layers"
        is_measuring = self.length_cache is not None or self.short_tokens is not None
        return "the model looks at the length of a sequence" if is_measuring else ""

    def _forward(
        self, cache: ModuleKvCache, states: ModuleStates, fast_path: _FastPath | None, batch: PackedBatch
    ) -> Iterator[Tensor]:
        attentions, state_step = self.open_attentions(cache, batch), states.step(batch.spans)
        rows = fast_path(batch, attentions, state_step) if fast_path else None
        if rows is None:
            logits = self._run(
                batch, cache.attend_with(attentions), state_step, **self._describe_cache(batch)
            )
            rows = (row[:width] for row, width in zip(logits, self.head.widths, strict=True))
        if missing := self.vocabulary_size - self.head.weight.shape[0]:  # tokens that it can only read
            return (functional.pad(row, (0, missing), value=_IMPOSSIBLE) for row in rows)
        return rows

    def _describe_cache(self, batch: PackedBatch) -> dict[str, Any]:
        if self.length_cache is None:
            return {}
        terms = [position - row for row, position in enumerate(batch.positions)]
        self.length_cache.length = length = upload(terms, self.ops.device)
        # Without a mask, a model would make one as long as the cache.
        return {"cache": self.length_cache, "attention_mask": torch.ones_like(length)[None]}

    def _run_alone(
        self,
        tokens: list[int],
        implementation: str,
        attend: Attend | None,
        states: StateStep | None = None,
        **inputs: Any,
    ) -> Tensor:
        rows = list(range(len(tokens)))
        self._choose_attention(implementation)
        try:
            return self._run(
                PackedBatch([Span(0, len(rows), ())], tokens, rows, rows), attend, states, **inputs
            )
        finally:
            self._choose_attention(PAGED)

    def _run(
        self, batch: PackedBatch, attend: Attend | None, states: StateStep | None, **inputs: Any
    ) -> Tensor:
        step = ModuleStep(batch, gather_updates(batch.adapted, len(batch.tokens)), attend, states)
        return self.run_step(step, self.describe_step(batch) | inputs)

    def _choose_attention(self, implementation: str) -> None:
        configs = {id(one.config): one.config for one in self._model.modules() if hasattr(one, "config")}
        for config in configs.values():
            config._attn_implementation = implementation

    def _look_up(self, ids: Tensor) -> Tensor:
        batch = self._slot.step.batch
        if ids.shape == (1, len(batch.tokens)):
            return self.embed(ids[0], batch)[None]
        return self.ops.place(self.embeddings[ids])

    def _insert_pictures(self, module: nn.Module, arguments: Any, hidden: Tensor) -> None:
        """After the module, which may scale the tokens' embeddings."""
        for rows, embeddings in self._slot.step.batch.pictures:
            hidden[0, rows] = embeddings
