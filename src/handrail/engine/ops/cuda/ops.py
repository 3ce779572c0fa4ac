"""`Ops` for a CUDA GPU. Products of floats go to cuBLAS, and a vision tower's attention to torch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from handrail.core.specs import Weights
from handrail.engine.ops.cuda.adapters import upload_tables
from handrail.engine.ops.cuda.capture import GraphCapture
from handrail.engine.ops.cuda.experts import GroupedProduct, route
from handrail.engine.ops.cuda.graphs import StepGraphs
from handrail.engine.ops.cuda.kv_cache import TritonKvCache
from handrail.engine.ops.cuda.launch import Product
from handrail.engine.ops.cuda.linear import TritonLinear, multiply_floats
from handrail.engine.ops.cuda.prologues import apply_prologue
from handrail.engine.ops.cuda.quantised import pack_product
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
    RowFunction,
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
        updates = upload_tables(updates, self.device)

        def apply(linear: Linear, rows: Tensor, residual: Tensor | None = None) -> Tensor:
            return cast(TritonLinear, linear).apply(rows, residual, updates.get(linear, ()))

        hidden = hidden.clone(memory_format=torch.contiguous_format)
        with torch.cuda.device_of(hidden):
            for index, (qkv, merge, up, down) in enumerate(layers):
                apply(merge, attend(index, apply(qkv, hidden)), hidden)
                apply(down, apply(up, hidden), hidden)
        return hidden

    # What a capture makes of torch's random state must stay usable outside inference mode.
    @torch.inference_mode(False)
    @torch.no_grad()
    def capture(
        self,
        run: RowFunction,
        inputs: Sequence[Tensor],
        attentions: Sequence[Attention],
        linears: Sequence[Linear],
        obstacle: str = "",
    ) -> RowFunction:
        if obstacle:
            _warn_of_no_graphs(obstacle)
            return run

        def launch(inputs: Sequence[Tensor], attentions: Sequence[Attention], updates: Updates) -> Tensor:
            return run(inputs, attentions, upload_tables(updates, self.device))

        graphs = StepGraphs(launch, inputs, attentions, linears)
        try:
            with torch.cuda.device_of(inputs[0]):
                graphs.capture(GraphCapture(self.device))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            _warn_of_no_graphs(str(error).strip().partition("\n")[0])
        return graphs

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


def _warn_of_no_graphs(reason: str) -> None:
    logging.getLogger("handrail").warning("Decoding is slower, as it has no CUDA graphs: %s", reason)


def _activate(activation: Prologue, rows: Tensor) -> Tensor:
    with torch.cuda.device_of(rows):
        return apply_prologue(activation, rows)
