"""The products of all a layer's experts in one launch. The host reads nothing, so a graph may hold it.

The pairs of a token and an expert are sorted by expert, and each expert's are cut into tiles. The grid has
room for the most tiles that there can be, and a program finds its own from the experts' counts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from handrail.engine.ops.cuda.launch import Card, card_of
from handrail.engine.ops.cuda.quantised import QuantisedProduct
from handrail.engine.ops.cuda.quantised_kernels import load_weights

_SORTED_AT_ONCE = 1024


class SortedPairs(NamedTuple):
    order: Tensor  # int32 [pairs], sorted by expert
    counts: Tensor  # int32 [experts]
    choices: int


class _GroupTiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def _choose_tiling(card: Card, dtype: torch.dtype, rows_each: float) -> _GroupTiling:
    if dtype is torch.float32 or card.capability < (8, 0):  # Triton uses no tensor cores for these
        return _GroupTiling(4, 64, 64, 4, 2) if rows_each <= 4 else _GroupTiling(32, 64, 32, 4, 2)
    if rows_each <= 12:
        return _GroupTiling(16, 64, 128, 4, 4)
    if rows_each <= 96 or card.capability != (9, 0):
        return _GroupTiling(64, 128, 64, 4, 3)
    return _GroupTiling(128, 128, 64, 8, 3)


def route(expert_count: int, chosen: Tensor) -> SortedPairs:
    order, counts = (chosen.new_empty(size, dtype=torch.int32) for size in (chosen.numel(), expert_count))
    with torch.cuda.device_of(chosen):
        _sort_pairs[(expert_count,)](chosen.contiguous(), order, counts, len(order), _SORTED_AT_ONCE)
    return SortedPairs(order, counts, chosen.shape[1])


@dataclass(frozen=True, slots=True)
class GroupedProduct:
    weights: Tensor | QuantisedProduct  # [experts, outputs, inputs] with any strides, or those as one matrix
    bias: Tensor | None  # [experts, outputs]
    outputs: int

    def __call__(self, rows: Tensor, routes: SortedPairs, shares: Tensor | None) -> Tensor:
        pairs, experts, held = len(routes.order), len(routes.counts), self.weights
        tiling = _choose_tiling(card_of(rows.device), rows.dtype, pairs / experts)
        out = rows.new_empty(pairs, self.outputs)
        matrix: tuple[object, ...]
        if isinstance(held, Tensor):
            matrix = (held, None, None, *held.stride(), 0, 0, None, None)
        else:
            counts = (held.codes.shape[1], held.scales.shape[1])
            matrix = (
                held.codes,
                held.scales,
                held.levels,
                0,
                0,
                0,
                *counts,
                held.block_size,
                held.lookup(rows),
            )
        grid = (triton.cdiv(self.outputs, tiling.outputs), min(pairs, pairs // tiling.rows + experts))
        with torch.cuda.device_of(rows):
            _multiply[grid](
                *(
                    rows,
                    routes.order,
                    routes.counts,
                    self.bias,
                    None if shares is None else shares.contiguous(),
                ),
                *(out, 1 if len(rows) == pairs else routes.choices, experts, self.outputs, rows.shape[1]),
                *(*matrix, triton.next_power_of_2(experts), tiling.rows, tiling.outputs, tiling.inputs),
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )
        return out if shares is None else out.view(*shares.shape, self.outputs).sum(1)


@triton.jit(do_not_specialize=["pair_count"])
def _sort_pairs(
    chosen: tl.tensor, order: tl.tensor, counts: tl.tensor, pair_count: int, block: tl.constexpr
) -> None:
    """Grid: [experts]. Each counts the pairs of those before it, and then lists its own."""
    expert, lanes = tl.program_id(0), tl.arange(0, block)
    earlier = tl.zeros((block,), tl.int32)
    for first in range(0, pair_count, block):
        earlier += (tl.load(chosen + first + lanes, first + lanes < pair_count, expert) < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, pair_count, block):
        is_own = tl.load(chosen + first + lanes, first + lanes < pair_count, -1) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, first + lanes, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, end - start)


@triton.jit
def _multiply(
    rows: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    bias: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    repeats: int,  # the pairs that share one of the rows
    expert_count: int,
    output_count: int,
    input_count: int,
    weights: tl.tensor,  # floats with the three strides, or the codes that `load_weights` takes
    scales: tl.tensor,
    levels: tl.tensor,
    expert_stride: int,
    output_stride: int,
    input_stride: int,
    code_count: int,
    scale_count: int,
    block_size: tl.constexpr,
    lookup: tl.constexpr,
    padded_experts: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    """Grid: [output tiles, row tiles]. out: [pairs, outputs], times their shares if there are any."""
    experts, row_tile = tl.arange(0, padded_experts), tl.program_id(1)
    sizes = tl.load(counts + experts, experts < expert_count, 0)
    tiles = (sizes + tile_rows - 1) // tile_rows
    is_before = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= expert_count:
        return
    own = (row_tile - tl.sum(tl.where(is_before, tiles, 0))) * tile_rows + tl.arange(0, tile_rows)
    is_row = own < tl.load(counts + expert)
    pairs = tl.load(order + tl.sum(tl.where(is_before, sizes, 0)) + own, is_row, 0)
    sources = rows + (pairs // repeats).to(tl.int64)[:, None] * input_count
    outputs = tl.program_id(0) * tile_outputs + tl.arange(0, tile_outputs)
    is_output = outputs[None, :] < output_count
    stacked = expert * output_count + outputs % output_count
    total = tl.zeros((tile_rows, tile_outputs), tl.float32)
    for step in range(tl.cdiv(input_count, tile_inputs)):
        inputs = step * tile_inputs + tl.arange(0, tile_inputs)
        tile = tl.load(sources + inputs[None, :], is_row[:, None] & (inputs[None, :] < input_count), 0.0)
        if scales is None:
            places = inputs[:, None] * input_stride + outputs[None, :] * output_stride
            is_weight = (inputs[:, None] < input_count) & is_output
            matrix = tl.load(weights + expert.to(tl.int64) * expert_stride + places, is_weight, 0.0)
        else:
            matrix = load_weights(
                weights, scales, levels, stacked, step, code_count, scale_count, block_size, lookup,
                tile_inputs, tile.dtype,
            ).T  # fmt: skip
        total = tl.dot(tile, matrix, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + stacked).to(tl.float32)[None, :]
    if shares is not None:
        total *= tl.load(shares + pairs).to(tl.float32)[:, None]
    tl.store(
        out + pairs.to(tl.int64)[:, None] * output_count + outputs[None, :],
        total,
        is_row[:, None] & is_output,
    )
