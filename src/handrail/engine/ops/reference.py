"""The operations in plain torch: what runs on a GPU or without kernels, and the kernels' reference."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from handrail.core.specs import Weights
from handrail.engine.blocks import Span
from handrail.engine.ops import paged
from handrail.engine.ops.experts import RoutedExperts, mix_pairs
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
    LowRankPart,
    Norm,
    Prologue,
    Role,
    RowFunction,
    RowUpdate,
    TransformerLayer,
    Updates,
)
from handrail.engine.ops.matrices import FourBitMatrix, Matrix, stack_matrices
from handrail.engine.ops.prologues import apply_prologue, place_prologue
from handrail.engine.ops.quantise import Int8Matrix, choose_storage, quantise_in_pieces
from handrail.engine.ops.recurrence import TorchRecurrence
from handrail.engine.pausing import pause

_CPU = torch.device("cpu")

_Product = Callable[[Tensor], Tensor]  # rows @ weight.T + bias


@dataclass(frozen=True, slots=True)
class _LowRankUpdate:
    parts: list[LowRankPart]
    affine: Tensor | None  # for a product that has its bias already
    norm: Prologue


@dataclass(frozen=True, slots=True, eq=False)
class TorchLinear:
    product: _Product
    bias: Tensor | None  # which the product adds
    prologue: Prologue
    device: torch.device
    dtype: torch.dtype

    def __call__(
        self, rows: Tensor, residual: Tensor | None = None, updates: Sequence[RowUpdate] = ()
    ) -> Tensor:
        changes = [(cast(_LowRankUpdate, update), slice(first, end)) for update, first, end in updates]
        prepared = apply_prologue(self.prologue, rows)
        for update, chosen in changes:
            if update.norm is not None:
                prepared[chosen] = apply_prologue(update.norm, rows[chosen])
        result = self.product(prepared)
        for update, chosen in changes:
            if update.affine is not None:
                result[chosen] = result[chosen] * update.affine[0] + update.affine[1]
            widened = prepared[chosen].float()  # as in PEFT, an adapter stays in float32 over half types
            for part in update.parts:
                outputs = slice(part.first_output, part.first_output + len(part.up))
                result[chosen, outputs] += widened @ part.down.T @ part.up.T
        return result if residual is None else result.add_(residual)

    def prepare_update(
        self, parts: Sequence[LowRankPart], affine: Tensor | None = None, norm: Norm | None = None
    ) -> object:
        placed = [replace(one, down=one.down.to(self.device), up=one.up.to(self.device)) for one in parts]
        if affine is not None:
            affine = affine.to(self.device, copy=True)
            if self.bias is not None:
                affine[1] += (1 - affine[0]) * self.bias
        return _LowRankUpdate(placed, affine, place_prologue(norm, self.device, self.dtype))


@dataclass(frozen=True, slots=True)
class TorchOps:
    weights: Weights
    description: str = "torch"
    device: torch.device = _CPU
    dtype: torch.dtype = torch.float32
    borrows: bool = False  # another owner keeps the matrices alive, so exact ones are never copied
    is_batch_invariant = False

    @property
    def is_asynchronous(self) -> bool:
        return self.device.type == "cuda"

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, self.dtype)

    def token_bytes(self, heads: Heads) -> int:
        return 2 * heads.kv_count * heads.size * self.dtype.itemsize

    def linear(
        self, weight: Matrix, bias: Tensor | None = None, prologue: Prologue = None, role: Role = Role.DECODER
    ) -> Linear:
        storage = choose_storage(weight, self.weights, role)
        bias = None if bias is None else self.place(bias)
        placed = place_prologue(prologue, self.device, self.dtype)
        return TorchLinear(self._make_product(weight, bias, storage), bias, placed, self.device, self.dtype)

    def cache_weights(self, root: Path, checkpoint: str, limit_bytes: int) -> None:
        """Nothing is packed here."""

    def finish_caching(self) -> None:
        pass

    def joint_linear(self, lazy: LazyMatrices, bias: Tensor | None, prologue: Prologue, role: Role) -> Linear:
        weights = lazy.read()
        if not (self.borrows and self.weights is Weights.EXACT and len(weights) > 1):
            return self.linear(stack_matrices(weights), bias, prologue, role)
        sizes = [weight.shape[0] for weight in weights]
        bias = None if bias is None else self.place(bias)
        biases = [None] * len(weights) if bias is None else bias.split(sizes)
        products = [self._make_product(*pair, Weights.EXACT) for pair in zip(weights, biases, strict=True)]
        placed = place_prologue(prologue, self.device, self.dtype)
        return TorchLinear(partial(_side_by_side, products), bias, placed, self.device, self.dtype)

    def experts(
        self, up: LazyExperts, activation: ExpertActivation, down: LazyExperts, norm: ExpertNorm | None = None
    ) -> Experts:
        activate = activation if callable(activation) else partial(apply_prologue, activation)
        first, second = (
            partial(_multiply_pairs, self._make_products(one), one.outputs) for one in (up, down)
        )
        return RoutedExperts(_sort_pairs, first, activate, second, norm)

    def kv_cache(self, heads: Heads, layers: Sequence[AttentionLayer], block_count: int) -> KvCache:
        return paged.TorchKvCache(heads, layers, block_count, self.device, self.dtype)

    def capture(
        self,
        run: RowFunction,
        inputs: Sequence[Tensor],
        attentions: Sequence[Attention],
        linears: Sequence[Linear],
        obstacle: str = "",
    ) -> RowFunction:
        return run

    def recurrence(self, spans: Sequence[Span]) -> TorchRecurrence:
        return TorchRecurrence(spans, self.device)

    def full_attention(self, heads: Heads, row_count: int, tile_count: int = 1) -> Attention:
        return lambda layer, qkv: paged.attend_all(heads, qkv, tile_count)

    def run_layers(
        self, layers: Sequence[TransformerLayer], hidden: Tensor, attend: Attention, updates: Updates
    ) -> Tensor:
        for index, (qkv, merge, up, down) in enumerate(layers):
            mixed = attend(index, qkv(hidden, None, updates.get(qkv, ())))
            hidden = merge(mixed, hidden, updates.get(merge, ()))
            pause()
            hidden = down(up(hidden, None, updates.get(up, ())), hidden, updates.get(down, ()))
            pause()
        return hidden

    def _make_products(self, lazy: LazyExperts) -> list[_Product]:
        borrows = self.borrows and self.weights is Weights.EXACT
        weights = lazy.borrow().unbind() if borrows else map(lazy.read, range(lazy.experts))
        biases = [None] * lazy.experts if lazy.bias is None else self.place(lazy.bias).unbind()
        return [self._make_product(*pair, self.weights) for pair in zip(weights, biases, strict=True)]

    def _make_product(self, weight: Matrix, bias: Tensor | None, storage: Weights) -> _Product:
        if storage is Weights.EXACT and isinstance(weight, Tensor):
            return partial(functional.linear, weight=self.place(weight), bias=bias)
        return partial(_restore_and_multiply, quantise_in_pieces(weight, storage, self.device), bias)


def _sort_pairs(chosen: Tensor) -> dict[int, Tensor]:
    """The pairs of each expert in use. On a GPU this waits for the router."""
    experts, order = chosen.flatten().sort(stable=True)
    counts = Counter(experts.tolist())
    return dict(zip(counts, order.split(list(counts.values())), strict=True))


def _multiply_pairs(
    products: Sequence[_Product], outputs: int, rows: Tensor, routes: dict[int, Tensor], shares: Tensor | None
) -> Tensor:
    result = rows.new_empty(sum(map(len, routes.values())), outputs)
    for expert, pairs in routes.items():
        result[pairs] = products[expert](rows[pairs // (len(result) // len(rows))])
    return result if shares is None else mix_pairs(result, shares)


def _side_by_side(products: Sequence[_Product], rows: Tensor) -> Tensor:
    return torch.cat([product(rows) for product in products], dim=1)


def _restore_and_multiply(
    pieces: Sequence[Int8Matrix | FourBitMatrix], bias: Tensor | None, rows: Tensor
) -> Tensor:
    result = torch.cat([functional.linear(rows, piece.restore().to(rows.dtype)) for piece in pieces], dim=1)
    return result if bias is None else result.add_(bias)
