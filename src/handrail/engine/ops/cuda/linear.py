"""A linear layer with its prologue and its adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from handrail.engine.ops.cuda.adapters import JoinedUpdate, TabledUpdates, add_updates, upload_tables
from handrail.engine.ops.cuda.launch import Product
from handrail.engine.ops.cuda.prologues import apply_prologue
from handrail.engine.ops.interface import LowRankPart, Norm, Prologue, RowUpdate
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
        if updates:
            updates = upload_tables({self: updates}, self.device)[self]
        with torch.cuda.device_of(rows):
            return self.apply(rows.contiguous(), None if residual is None else residual.clone(), updates)

    def apply(self, rows: Tensor, residual: Tensor | None, updates: Sequence[RowUpdate]) -> Tensor:
        """It adds to `residual` in place. `updates` are `TabledUpdates`, or there are none."""
        prepared = apply_prologue(self.prologue, rows)
        for update, first, end in updates:
            if (norm := cast(JoinedUpdate, update).norm) is not None:
                prepared[first:end] = apply_prologue(norm, rows[first:end])
        if residual is not None and not isinstance(updates, TabledUpdates) and self.bias is None:
            return self._multiply(prepared, residual, residual)
        product = self._multiply(prepared, rows.new_empty(len(rows), sum(self.sizes)), self.bias)
        if not isinstance(updates, TabledUpdates):
            return product if residual is None else residual.add_(product)
        out = product if residual is None else residual
        add_updates(prepared, product, residual, out, updates)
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
