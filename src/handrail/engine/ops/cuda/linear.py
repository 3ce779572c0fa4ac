"""A linear layer with its prologue and its adapters, and a stack of transformer layers made of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from handrail.engine.ops.cuda.adapters import JoinedUpdate, Segments, add_updates, max_rank, tabulate
from handrail.engine.ops.cuda.launch import Product
from handrail.engine.ops.cuda.prologues import apply_prologue
from handrail.engine.ops.devices import upload
from handrail.engine.ops.interface import Attention, LowRankPart, Norm, Prologue, RowUpdate, Updates
from handrail.engine.ops.prologues import place_prologue


def multiply_floats(weight: Tensor, rows: Tensor, out: Tensor, added: Tensor | None) -> None:
    if added is None:
        torch.mm(rows, weight.T, out=out)
    else:
        torch.addmm(added, rows, weight.T, out=out)


@dataclass(frozen=True, slots=True, eq=False)
class TritonLinear:
    products: Sequence[Product]  # side by side; several only where the matrices belong to a live model
    sizes: list[int]
    inputs: int
    bias: Tensor | None
    prologue: Prologue
    device: torch.device
    dtype: torch.dtype

    def __call__(
        self, rows: Tensor, residual: Tensor | None = None, updates: Sequence[RowUpdate] = ()
    ) -> Tensor:
        segments = None
        if updates:
            table = tabulate([updates])
            segments = Segments(upload(table, self.device)[:, 0], max_rank(table))
        with torch.cuda.device_of(rows):
            return self.apply(
                rows.contiguous(), None if residual is None else residual.clone(), updates, segments
            )

    def apply(
        self, rows: Tensor, residual: Tensor | None, updates: Sequence[RowUpdate], segments: Segments | None
    ) -> Tensor:
        """It adds to `residual` in place. Of `updates` it reads only the norms; the rest is in `segments`."""
        prepared = apply_prologue(self.prologue, rows)
        for update, first, end in updates:
            if (norm := cast(JoinedUpdate, update).norm) is not None:
                prepared[first:end] = apply_prologue(norm, rows[first:end])
        if residual is not None and segments is None and self.bias is None:
            return self._multiply(prepared, residual, residual)
        product = self._multiply(prepared, rows.new_empty(len(rows), sum(self.sizes)), self.bias)
        if segments is None:
            return product if residual is None else residual.add_(product)
        out = product if residual is None else residual
        add_updates(prepared, product, residual, out, segments)
        return out

    def prepare_update(
        self, parts: Sequence[LowRankPart], affine: Tensor | None = None, norm: Norm | None = None
    ) -> object:
        if affine is not None:
            affine = affine.to(self.device, copy=True).contiguous()
            if self.bias is not None:
                affine[1] += (1 - affine[0]) * self.bias
        placed = place_prologue(norm, self.device, self.dtype)
        return JoinedUpdate.join(parts, affine, placed, sum(self.sizes), self.device)

    def _multiply(self, rows: Tensor, out: Tensor, added: Tensor | None) -> Tensor:
        if len(self.products) == 1:
            self.products[0](rows, out, added)
            return out
        terms = [None] * len(self.sizes) if added is None else added.split(self.sizes, -1)
        for product, columns, term in zip(self.products, out.split(self.sizes, 1), terms, strict=True):
            product(rows, columns, term)
        return out


def run_in_place(
    linears: Sequence[TritonLinear],
    hidden: Tensor,
    attend: Attention,
    updates: Updates,
    segments: Sequence[Segments | None],
) -> None:
    """`linears` are those of each `TransformerLayer` in turn."""

    def apply(at: int, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        return linears[at].apply(rows, residual, updates.get(linears[at], ()), segments[at])

    for at in range(0, len(linears), 4):
        apply(at + 1, attend(at // 4, apply(at, hidden)), hidden)
        apply(at + 3, apply(at + 2, hidden), hidden)
