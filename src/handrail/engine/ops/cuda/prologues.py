"""Norms and activations, each in one launch. They compute in float32, and round once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from handrail.engine.ops.interface import Activation, LayerNorm, Prologue, RmsNorm

_ACTIVATION_BLOCK = 1024


def apply_prologue(prologue: Prologue, rows: Tensor) -> Tensor:
    count, width = rows.shape
    match prologue:
        case RmsNorm() | LayerNorm():
            out, block = torch.empty_like(rows), triton.next_power_of_2(width)
            bias = prologue.bias if isinstance(prologue, LayerNorm) else None
            warps = min(max(block // 512, 1), 16)
            _normalise[(count,)](
                rows, out, prologue.weight, bias, prologue.epsilon, width, block, num_warps=warps
            )
            return out
        case Activation():
            width //= 2 if prologue.is_gated else 1
            out = rows.new_empty(count, width)
            grid = (count, triton.cdiv(width, _ACTIVATION_BLOCK))
            kind = prologue.value.removesuffix("_gate")
            _activate[grid](rows, out, width, kind, prologue.is_gated, _ACTIVATION_BLOCK)
            return out
        case None:
            return rows


@triton.jit
def _normalise(
    rows: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # None for an RMS norm
    epsilon: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    inside = columns < width
    places = tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(rows + places, inside, other=0).to(tl.float32)
    factors = tl.load(weight + columns, inside, other=0).to(tl.float32)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row) / width, 0)
    row *= tl.rsqrt(tl.sum(row * row) / width + epsilon) * factors
    if bias is not None:
        row += tl.load(bias + columns, inside, other=0).to(tl.float32)
    tl.store(out + places, row, inside)


@triton.jit
def _activate(
    rows: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    kind: tl.constexpr,
    is_gated: tl.constexpr,
    block: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    first = tl.program_id(0).to(tl.int64) * width
    source = rows + (2 * first if is_gated else first) + columns
    values = tl.load(source, inside, other=0).to(tl.float32)
    if kind == "silu":
        values *= tl.sigmoid(values)
    elif kind == "relu":
        values = tl.where(values < 0, 0, values)
    elif kind == "quick_gelu":
        values *= tl.sigmoid(1.702 * values)
    elif kind == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2x)
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    else:
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    if is_gated:
        values *= tl.load(source + width, inside, other=0).to(tl.float32)
    tl.store(out + first + columns, values, inside)
