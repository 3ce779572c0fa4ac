"""`Ops` for a CUDA GPU. Products of floats go to cuBLAS, and a vision tower's attention to torch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from handrail.core.specs import Weights
from handrail.engine.blocks import BLOCK_TOKENS, Span, blocks_for
from handrail.engine.ops.cuda.adapters import Segments, max_rank, tabulate
from handrail.engine.ops.cuda.experts import GroupedProduct, route
from handrail.engine.ops.cuda.graphs import Capture, GraphCapture, LayerGraphs
from handrail.engine.ops.cuda.kv_cache import StepAttention, TritonKvCache
from handrail.engine.ops.cuda.launch import Product
from handrail.engine.ops.cuda.linear import TritonLinear, multiply_floats, run_in_place
from handrail.engine.ops.cuda.prologues import apply_prologue
from handrail.engine.ops.cuda.quantised import pack_product
from handrail.engine.ops.devices import upload
from handrail.engine.ops.experts import RoutedExperts, stack_experts
from handrail.engine.ops.interface import (
    Attention,
    AttentionLayer,
    ExpertActivation,
    ExpertNorm,
    Experts,
    Heads,
    KvCache,
    LazyExperts,
    LazyMatrices,
    Linear,
    Prologue,
    Role,
    TransformerLayer,
    Updates,
)
from handrail.engine.ops.matrices import Matrix, stack_matrices
from handrail.engine.ops.prologues import place_prologue
from handrail.engine.ops.quantise import choose_storage
from handrail.engine.ops.reference import TorchOps


@dataclass(frozen=True, slots=True)
class TritonOps(TorchOps):
    def linear(
        self, weight: Matrix, bias: Tensor | None = None, prologue: Prologue = None, role: Role = Role.DECODER
    ) -> Linear:
        outputs, inputs = weight.shape
        return self.joint_linear(LazyMatrices("", outputs, inputs, lambda: [weight]), bias, prologue, role)

    def joint_linear(self, lazy: LazyMatrices, bias: Tensor | None, prologue: Prologue, role: Role) -> Linear:
        weights = lazy.read()
        if not (self.borrows and self.weights is Weights.EXACT):
            weights = [stack_matrices([weight.to(self.device) for weight in weights])]
        return TritonLinear(
            [self._pack(weight, choose_storage(weight, self.weights, role)) for weight in weights],
            [weight.shape[0] for weight in weights],
            lazy.inputs,
            None if bias is None else self.place(bias),
            place_prologue(prologue, self.device, self.dtype),
            self.device,
            self.dtype,
        )

    def experts(
        self, up: LazyExperts, activation: ExpertActivation, down: LazyExperts, norm: ExpertNorm | None = None
    ) -> Experts:
        activate = activation if callable(activation) else partial(_activate, activation)
        return RoutedExperts(partial(route, up.experts), self._group(up), activate, self._group(down), norm)

    def kv_cache(self, heads: Heads, layers: Sequence[AttentionLayer], block_count: int) -> KvCache:
        return TritonKvCache(heads, layers, block_count, self.device, self.dtype)

    def run_layers(
        self, layers: Sequence[TransformerLayer], hidden: Tensor, attend: Attention, updates: Updates
    ) -> Tensor:
        linears = _flatten(layers)
        own = [updates.get(linear, ()) for linear in linears]
        table = tabulate(own) if any(own) else None
        with torch.cuda.device_of(hidden):
            if isinstance(attend, StepAttention) and (graphs := attend.cache.graphs):
                replayed = graphs.replay(linears, hidden, attend, updates, table)
                if replayed is not None:
                    return replayed
            segments: list[Segments | None] = [None] * len(linears)
            if table is not None:
                rank, tables = max_rank(table), upload(table, self.device).unbind(1)
                segments = [
                    Segments(one, rank) if has else None for one, has in zip(tables, own, strict=True)
                ]
            hidden = hidden.clone(memory_format=torch.contiguous_format)
            run_in_place(linears, hidden, attend, updates, segments)
        return hidden

    # What a capture makes of torch's random state must stay usable outside inference mode.
    @torch.inference_mode(False)
    @torch.no_grad()
    def warm_up(self, layers: Sequence[TransformerLayer], cache: KvCache, step_tokens: int) -> None:
        assert isinstance(cache, TritonKvCache)
        if not self.is_asynchronous:
            return
        count = min(step_tokens, cache.block_count * BLOCK_TOKENS)
        attend = cache.attention(
            [Span(0, count, range(blocks_for(count)))], torch.zeros(count, cache.heads.size)
        )
        hidden = self.place(torch.zeros(count, _flatten(layers)[0].inputs, device=self.device))
        self.run_layers(layers, hidden, attend, {})
        try:
            with torch.cuda.device_of(hidden):
                capture_layers(layers, cache, GraphCapture(self.device))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
            logging.getLogger("handrail").warning("Decoding is slower, as it has no CUDA graphs: %s", reason)

    def _group(self, lazy: LazyExperts) -> GroupedProduct:
        bias = None if lazy.bias is None else self.place(lazy.bias).contiguous()
        if self.borrows and self.weights is Weights.EXACT:
            return GroupedProduct(self.place(lazy.borrow()), bias, lazy.outputs)
        stack = stack_experts(lazy, lazy.outputs, self.device)
        if self.weights is Weights.EXACT and isinstance(stack, Tensor):
            return GroupedProduct(self.place(stack).view(lazy.experts, lazy.outputs, -1), bias, lazy.outputs)
        return GroupedProduct(pack_product(stack, self.weights, self.device), bias, lazy.outputs)

    def _pack(self, weight: Matrix, storage: Weights) -> Product:
        if storage is Weights.EXACT and isinstance(weight, Tensor):
            return partial(multiply_floats, self.place(weight))
        return pack_product(weight, storage, self.device)


def capture_layers(layers: Sequence[TransformerLayer], cache: TritonKvCache, capture: Capture) -> None:
    cache.graphs = LayerGraphs(_flatten(layers), cache.attend, cache.heads.size, capture)


def _activate(activation: Prologue, rows: Tensor) -> Tensor:
    with torch.cuda.device_of(rows):
        return apply_prologue(activation, rows)


def _flatten(layers: Sequence[TransformerLayer]) -> list[TritonLinear]:
    return [cast(TritonLinear, linear) for layer in layers for linear in layer]
