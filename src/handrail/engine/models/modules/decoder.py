"""The decoder that is a model's own modules. A step passes through them as one sequence of packed rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.blocks import Span
from handrail.engine.models.checkpoint import Config, LayerInventory, WeightScope, unsupported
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
from handrail.engine.models.modules.layers import HeldWeight, hold_weight
from handrail.engine.models.modules.proof import prove
from handrail.engine.models.modules.recurrent import ModuleStates, Shape, exchange_recurrences, trace_states
from handrail.engine.models.modules.step import Attend, ModuleStep, StateStep, StepSlot
from handrail.engine.models.projection import among_rows, gather_updates
from handrail.engine.models.stored_names import module_tensors
from handrail.engine.ops.devices import take_rows, upload
from handrail.engine.ops.interface import Ops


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
        self.context_tokens = _measure_context(model)
        self._model, self._slot = model, StepSlot()
        self._head = _OutputLayer(self, self._slot, HeldWeight(embeddings.shape, like))
        model.set_submodule(self.output_layer, self._head)
        hold_weight(table, HeldWeight(embeddings.shape, like, self._look_up))
        table.register_forward_hook(self._insert_pictures)
        exchange_recurrences(model)
        tree.fill_modules(model, root)
        self._slot.attach(model)
        self._calls: list[AttentionCall] = []
        self._state_shapes: list[Shape] = []
        states = trace_states(self._state_shapes, ops, [Span(0, 3, ())])
        self._run_alone([0, 0, 0], TRACED, trace_attention(self._calls, self.context_tokens), states)
        self.state_bytes = sum(map(prod, self._state_shapes)) * torch.float32.itemsize
        _check_cache_windows(model, self._calls, self.context_tokens)
        # A model that keeps nothing still needs its blocks counted.
        self.token_bytes = max(sum(ops.token_bytes(call.heads) for call in self._calls), 1)

    def start(self, block_count: int, step_tokens: int, state_count: int = 1) -> Forward:
        states = ModuleStates(self.ops, self._state_shapes, state_count)
        return partial(self._forward, ModuleKvCache(self.ops, self._calls, block_count), states)

    def score_plainly(self, tokens: list[int]) -> Tensor:
        """[tokens, vocabulary], with transformers' own attention."""
        return self._run_alone(tokens, "eager", None)

    def _forward(self, cache: ModuleKvCache, states: ModuleStates, batch: PackedBatch) -> Iterator[Tensor]:
        logits = self._run(batch, cache.attention(batch.spans), states.step(batch.spans))
        return (row[:width] for row, width in zip(logits, self._head.widths, strict=True))

    def _run_alone(
        self, tokens: list[int], implementation: str, attend: Attend | None, states: StateStep | None = None
    ) -> Tensor:
        rows = list(range(len(tokens)))
        self._choose_attention(implementation)
        try:
            return self._run(PackedBatch([Span(0, len(rows), ())], tokens, rows, rows), attend, states)
        finally:
            self._choose_attention(PAGED)

    @torch.inference_mode()
    def _run(self, batch: PackedBatch, attend: Attend | None, states: StateStep | None) -> Tensor:
        self._slot.step = ModuleStep(batch, gather_updates(batch.adapted, len(batch.tokens)), attend, states)
        try:
            ids, positions = self.upload_tokens(batch), upload(batch.positions, self.ops.device)
            output = self._model(
                input_ids=ids[None], position_ids=positions[None], use_cache=False, return_dict=True
            )
        finally:
            del self._slot.step
        logits: Tensor = output.logits[0].float()
        return logits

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


def load_module_decoder(
    config: Config, stored: Mapping[str, Tensor], ops: Ops
) -> tuple[Decoder, WeightScope]:
    with _refusing_faults():
        model = tree.build_modules(config, ops.place(torch.empty(0)).dtype)
        root = tree.untangle(model, WeightScope(module_tensors(model, stored), ops, LayerInventory()))
        decoder = ModuleDecoder(model, root)
        prove(decoder, decoder.score_plainly)
    return decoder, root


@contextmanager
def _refusing_faults() -> Iterator[None]:
    """Code that we have never seen may fail in any way on the exchanged parts, and still be sound."""
    try:
        yield
    except (HandrailError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        message = f"This model's code fails on the engine's layers ({type(error).__name__}: {cause})."
        raise HandrailError(message, ErrorCode.UNSUPPORTED) from error


def _measure_context(model: Any) -> int:
    for module in model.modules():
        if "longrope" in str(getattr(module, "rope_type", "")):  # it turns on the longest sequence in a step
            raise unsupported("rope_type", "longrope")
    return count_context(model.config, getattr(model.config, TRAINED_LENGTH, None))


def _check_cache_windows(model: Any, calls: list[AttentionCall], context_tokens: int) -> None:
    """generate() forgets what leaves its cache's window, even in a model whose masks have none."""
    for layer in DynamicCache(config=model.config).layers:
        window = getattr(layer, "sliding_window", None) or context_tokens
        if window < context_tokens and all(call.layer.window != window for call in calls):
            raise unsupported("sliding_window or attention_chunk_size", window)
