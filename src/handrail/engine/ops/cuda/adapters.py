"""The low-rank updates of any adapters to one layer, in two launches.

The kernels find the matrices through a table of addresses, so one CUDA graph serves every mix of adapters.
A layer's table is int64 [1 + segments, 6]. It starts with the number of segments, and each segment is a
`JoinedUpdate.fields` followed by its first row and its end row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from handrail.engine.ops.devices import upload
from handrail.engine.ops.interface import LowRankPart, Prologue, RowUpdate, Updates

FIELDS = 6
_TILE = 16  # rows, and ranks: the least that `tl.dot` takes
_MAX_SPLITS = 16  # of the inputs
_RANK_LANES = 4
_INPUT_BLOCK, _OUTPUT_BLOCK = 128, 128


@dataclass(frozen=True, slots=True, eq=False)
class JoinedUpdate:
    """All float32, as in PEFT. The parts of a joint layer are one update with the sum of their ranks."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [rank, outputs]; zero outside each part's own outputs
    affine: Tensor | None  # [2, outputs], for a product that has its bias already
    norm: Prologue
    fields: tuple[int, int, int, int]

    @classmethod
    def join(
        cls,
        parts: Sequence[LowRankPart],
        affine: Tensor | None,
        norm: Prologue,
        outputs: int,
        device: torch.device,
    ) -> "JoinedUpdate":
        down = torch.cat([part.down for part in parts] or [torch.empty(0, 0)]).to(device)
        up = torch.zeros(len(down), outputs, device=device)
        for part, own in zip(parts, up.split([len(part.down) for part in parts]), strict=False):
            own[:, part.first_output : part.first_output + len(part.up)] = part.up.to(device).T
        fields = (down.data_ptr(), up.data_ptr(), 0 if affine is None else affine.data_ptr(), len(down))
        return cls(down, up, affine, norm, fields)


class TabledUpdates(list[RowUpdate]):
    """One layer's, with their table on the device. In a graph the list is empty, and the table changes."""

    def __init__(self, updates: Sequence[RowUpdate], table: Tensor, rank: int) -> None:
        super().__init__(updates)
        self.table, self.max_rank = table, rank


def upload_tables(updates: Updates, device: torch.device) -> Updates:
    """All layers' in one copy."""
    if not updates or isinstance(next(iter(updates.values())), TabledUpdates):
        return updates
    table = tabulate(list(updates.values()))
    rank, tables = max_rank(table), upload(table, device).unbind(1)
    return {
        linear: TabledUpdates(own, one, rank)
        for (linear, own), one in zip(updates.items(), tables, strict=True)
    }


def tabulate(layers: Sequence[Sequence[RowUpdate]]) -> NDArray[np.int64]:
    """[1 + segments, layers, FIELDS]"""
    table = np.zeros((1 + max(map(len, layers)), len(layers), FIELDS), np.int64)
    table[0, :, 0] = [len(updates) for updates in layers]
    for index, updates in enumerate(layers):
        for at, (update, first, end) in enumerate(updates, 1):
            table[at, index] = (*cast(JoinedUpdate, update).fields, first, end)
    return table


def max_rank(table: NDArray[np.int64]) -> int:
    return int(table[..., 3].max())


def add_updates(
    rows: Tensor, product: Tensor, residual: Tensor | None, out: Tensor, updates: TabledUpdates
) -> None:
    """out = product + updates + residual. `out` may be either of those."""
    (count, inputs), outputs = rows.shape, out.shape[1]
    tiles, width = triton.cdiv(count, _TILE), triton.cdiv(max(updates.max_rank, 1), _TILE) * _TILE
    splits = min(max(_MAX_SPLITS**2 // tiles, 1), _MAX_SPLITS, triton.cdiv(inputs, _INPUT_BLOCK))
    lowered = rows.new_empty(splits, count, width, dtype=torch.float32)
    # tf32 has as many digits as float16, and the result is rounded to a half type anyway.
    precision = "ieee" if rows.dtype is torch.float32 else "tf32"
    shared = (updates.table, updates.table.stride(0), lowered, count, width, precision, _TILE)
    _multiply_down[tiles, splits, min(width // _TILE, _RANK_LANES)](rows, inputs, *shared, _INPUT_BLOCK)
    _multiply_up[tiles, triton.cdiv(outputs, _OUTPUT_BLOCK)](
        product, residual, out, outputs, splits, *shared, _OUTPUT_BLOCK, _MAX_SPLITS, num_stages=1
    )


@triton.jit
def _floats_at(address: tl.tensor) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)


@triton.jit(do_not_specialize=["table_stride", "row_count"])
def _multiply_down(
    source: tl.tensor,
    inputs: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    lowered: tl.tensor,  # [splits, rows, width]
    row_count: tl.tensor,
    width: tl.tensor,
    precision: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
) -> None:
    first_row, split = tl.program_id(0) * tile, tl.program_id(1)
    rows = (first_row + tl.arange(0, tile)).to(tl.int64)[:, None]
    for index in range(tl.load(table).to(tl.int32)):
        segment = table + (1 + index) * table_stride
        down, rank = _floats_at(tl.load(segment)), tl.load(segment + 3).to(tl.int32)
        first, end = tl.load(segment + 4), tl.load(segment + 5)
        if (first < first_row + tile) & (end > first_row):
            is_own = (rows >= first) & (rows < end)
            for first_rank in range(tl.program_id(2) * tile, rank, tl.num_programs(2) * tile):
                ranks = (first_rank + tl.arange(0, tile))[None, :]
                sums = tl.zeros([tile, tile], tl.float32)
                for start in range(split * block, inputs, tl.num_programs(1) * block):
                    columns = start + tl.arange(0, block)
                    inside = columns < inputs
                    left = tl.load(
                        source + rows * inputs + columns[None, :], is_own & inside[None, :], other=0
                    )
                    right = tl.load(
                        down + ranks * inputs + columns[:, None], (ranks < rank) & inside[:, None], other=0
                    )
                    sums = tl.dot(left.to(tl.float32), right, sums, input_precision=precision)
                tl.store(lowered + (split * row_count + rows) * width + ranks, sums, is_own)


@triton.jit(do_not_specialize=["splits", "table_stride", "row_count"])
def _multiply_up(
    product: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    splits: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    lowered: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    precision: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
    max_splits: tl.constexpr,
) -> None:
    first_row = tl.program_id(0) * tile
    rows = (first_row + tl.arange(0, tile)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    places, inside = rows * outputs + columns, (rows < row_count) & (columns < outputs)
    each = tl.arange(0, max_splits)[:, None, None]
    result = tl.load(product + places, inside, other=0).to(tl.float32)
    for index in range(tl.load(table).to(tl.int32)):
        segment = table + (1 + index) * table_stride
        up, affine = _floats_at(tl.load(segment + 1)), tl.load(segment + 2)
        rank, first, end = tl.load(segment + 3).to(tl.int32), tl.load(segment + 4), tl.load(segment + 5)
        if (first < first_row + tile) & (end > first_row):
            is_own, changed = (rows >= first) & (rows < end), result
            if affine != 0:
                changed *= tl.load(_floats_at(affine) + columns, columns < outputs, other=0)
                changed += tl.load(_floats_at(affine) + outputs + columns, columns < outputs, other=0)
            for first_rank in range(0, rank, tile):
                ranks = first_rank + tl.arange(0, tile)
                parts = lowered + each * row_count * width + (rows * width + ranks[None, :])[None, :, :]
                left = tl.sum(tl.load(parts, (each < splits) & is_own[None, :, :], other=0), 0)
                is_held = (ranks < rank)[:, None] & (columns < outputs)
                right = tl.load(up + ranks[:, None].to(tl.int64) * outputs + columns, is_held, other=0)
                changed = tl.dot(left, right, changed, input_precision=precision)
            result = tl.where(is_own, changed, result)  # zero times an adapter's NaN would reach the others
    if residual is not None:
        result += tl.load(residual + places, inside, other=0).to(tl.float32)
    tl.store(out + places, result, inside)
