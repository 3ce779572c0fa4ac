"""Kernels that turn a tile of int8 or 4-bit codes into floats, and multiply by it or store it.

codes: [outputs, code_count]. A byte is an int8, or two 4-bit codes if there are `levels`, float32 [16].
lookup: None, or `lookup_assembly` for those levels, which is quicker than loading them.
scales: [outputs, scale_count], one for each `block_size` inputs.
"""

from functools import cache

import torch
import triton
import triton.language as tl

from handrail.engine.ops.matrices import Codebook


@cache
def lookup_assembly(code: Codebook, dtype: torch.dtype) -> str:
    """PTX that turns four bytes of codes ($4) and their scales ($5 to $8) into pairs of weights ($0 to $3).

    A load for each level would be slower than reading the matrix in floats. `prmt` picks four bytes out of
    eight by four nibbles, so a half type's levels fit in registers: their low bytes, and their high bytes.
    A code's three low bits pick from both halves of such a table, and its high bit picks between the two.
    """
    table = code.levels.to(dtype).view(torch.uint8).view(16, 2).T.flatten().view(torch.uint32).tolist()
    fma = "fma.rn.bf16x2" if dtype is torch.bfloat16 else "fma.rn.f16x2"  # before 9.0 bfloat16 has no `mul`
    look_up_four = f"""
        prmt.b32 first, word0, {table[1]}, entry;  prmt.b32 second, word1, {table[3]}, entry;
        prmt.b32 low, first, second, side;
        prmt.b32 first, word2, {table[5]}, entry;  prmt.b32 second, word3, {table[7]}, entry;
        prmt.b32 high, first, second, side;
        prmt.b32 first, low, high, 0x4051;  prmt.b32 second, low, high, 0x6273;"""
    # `prmt` takes one constant only. Unless the other seems to vary by thread, ptxas sets it anew each time.
    return f"""{{
        .reg .b32 word<4>, entry, side, first, second, low, high, zero;
        mov.b32 first, %lanemask_lt;  mov.b32 second, %lanemask_gt;  and.b32 zero, first, second;
        or.b32 word0, zero, {table[0]};  or.b32 word1, zero, {table[2]};
        or.b32 word2, zero, {table[4]};  or.b32 word3, zero, {table[6]};
        or.b32 first, zero, 0x32103210;
        mov.b32 zero, 0x80008000;
        and.b32 entry, $4, 0x77777777;
        shr.u32 side, $4, 1;  lop3.b32 side, side, 0x44444444, first, 0xEA;
        {look_up_four}
        {fma} $0, first, $5, zero;  {fma} $1, second, $6, zero;
        shr.u32 entry, entry, 16;  shr.u32 side, side, 16;
        {look_up_four}
        {fma} $2, first, $7, zero;  {fma} $3, second, $8, zero;
    }}"""


@triton.jit
def _repeat(tile: tl.tensor, times: tl.constexpr) -> tl.tensor:
    repeated = tl.broadcast_to(tile[:, :, None], (tile.shape[0], tile.shape[1], times))
    return repeated.reshape(tile.shape[0], tile.shape[1] * times)


@triton.jit
def load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    outputs: tl.tensor,
    step: int,
    code_count: int,
    scale_count: int,
    block_size: tl.constexpr,
    lookup: tl.constexpr,
    tile_inputs: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[outputs, tile_inputs], with zeros beyond the last block."""
    tile_codes: tl.constexpr = tile_inputs if levels is None else tile_inputs // 2
    run: tl.constexpr = min(block_size & -block_size, tile_inputs)  # a power of two within one block
    places = step * tile_codes + tl.arange(0, tile_codes)[None, :]
    blocks = (step * (tile_inputs // run) + tl.arange(0, tile_inputs // run)[None, :]) // (block_size // run)
    tile = tl.load(codes + outputs[:, None].to(tl.int64) * code_count + places, places < code_count, 0)
    factors = tl.load(scales + outputs[:, None] * scale_count + blocks, blocks < scale_count, 0.0)
    if lookup is not None:
        twice = factors.to(dtype).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001
        operands = (tile, _repeat(twice, run // 2))
        pairs = tl.inline_asm_elementwise(lookup, "=r,=r,=r,=r,r,r,r,r,r", operands, tl.uint32, True, 4)
        weights = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(dtype, bitcast=True)
    elif levels is not None:
        found = tl.interleave(tl.load(levels + (tile >> 4)), tl.load(levels + (tile & 15)))
        weights = (found * _repeat(factors.to(tl.float32), run)).to(dtype)
    else:
        wide: tl.constexpr = dtype if dtype == tl.bfloat16 else tl.float32  # a scale may underflow float16
        weights = (tile.to(wide) * _repeat(factors.to(wide), run)).to(dtype)
    return weights


@triton.jit
def _finish(
    total: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    is_inside: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    added: tl.tensor,
    added_stride: int,
    adds: int,
) -> None:
    total += tl.load(added + rows * added_stride + outputs, is_inside & (adds != 0), 0.0).to(tl.float32)
    tl.store(out + rows * out_stride + outputs, total, is_inside)


@triton.jit(do_not_specialize=["row_count", "steps", "adds"])
def multiply(
    rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    added: tl.tensor,
    added_stride: int,
    adds: int,
    row_count: int,
    output_count: int,
    input_count: int,
    code_count: int,
    scale_count: int,
    steps: int,
    block_size: tl.constexpr,
    lookup: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
    weights_first: tl.constexpr,
) -> None:
    """Grid: [row tiles, output tiles, parts]. A part is `steps` tiles of inputs.

    A single part writes `out`. Several write `sums` [parts, rows, outputs], for `add_parts`.
    """
    own_rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]
    outputs = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    part, is_row, wrapped = tl.program_id(2), own_rows < row_count, outputs % output_count
    total = tl.zeros((tile_outputs, tile_rows) if weights_first else (tile_rows, tile_outputs), tl.float32)
    for step in range(part * steps, (part + 1) * steps):
        inputs = step * tile_inputs + tl.arange(0, tile_inputs)[None, :]
        tile = tl.load(rows + own_rows * input_count + inputs, is_row & (inputs < input_count), 0.0)
        weights = load_weights(
            codes,
            scales,
            levels,
            wrapped,
            step,
            code_count,
            scale_count,
            block_size,
            lookup,
            tile_inputs,
            tile.dtype,
        )
        if weights_first:
            total = tl.dot(weights, tile.T, total, input_precision="ieee")
        else:
            total = tl.dot(tile, weights.T, total, input_precision="ieee")
    if weights_first:
        total = total.T
    is_inside = is_row & (outputs[None, :] < output_count)
    if tl.num_programs(2) == 1:
        _finish(total, own_rows, outputs[None, :], is_inside, out, out_stride, added, added_stride, adds)
    else:
        tl.store(sums + (part * row_count + own_rows) * output_count + outputs[None, :], total, is_inside)


@triton.jit(do_not_specialize=["part_count", "adds"])
def add_parts(
    sums: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    added: tl.tensor,
    added_stride: int,
    adds: int,
    output_count: int,
    part_count: int,
    most_parts: tl.constexpr,
    tile_outputs: tl.constexpr,
) -> None:
    """Grid: [rows, output tiles]. Atomic sums would spare this kernel, but their order varies."""
    row, outputs = tl.program_id(0), tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    is_inside = outputs < output_count
    total = tl.zeros((tile_outputs,), tl.float32)
    for part in tl.static_range(most_parts):  # unrolled, so that all the loads are under way at once
        places = (part * tl.num_programs(0) + row) * output_count + outputs
        total += tl.load(sums + places, is_inside & (part < part_count), 0.0)
    _finish(total, row, outputs, is_inside, out, out_stride, added, added_stride, adds)


@triton.jit
def restore(
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    out: tl.tensor,
    output_count: int,
    input_count: int,
    code_count: int,
    scale_count: int,
    block_size: tl.constexpr,
    lookup: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    """Grid: [output tiles, input tiles]. out: [outputs, inputs]."""
    outputs, step = tl.program_id(0) * tile_outputs + tl.arange(0, tile_outputs), tl.program_id(1)
    inputs = step * tile_inputs + tl.arange(0, tile_inputs)[None, :]
    wrapped = outputs % output_count
    dtype: tl.constexpr = out.dtype.element_ty
    weights = load_weights(
        codes, scales, levels, wrapped, step, code_count, scale_count, block_size, lookup, tile_inputs, dtype
    )
    is_inside = (outputs[:, None] < output_count) & (inputs < input_count)
    tl.store(out + outputs[:, None] * input_count + inputs, weights, is_inside)
