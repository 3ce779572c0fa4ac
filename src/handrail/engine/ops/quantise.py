"""Rounds weights to 8 or 4 bits, with one scale for each group of inputs. It needs no sample of data."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from handrail.core.specs import Weights
from handrail.engine.ops.interface import Role
from handrail.engine.ops.matrices import Code, FourBitMatrix, Matrix, as_floats

GROUP = 32
# The kernels sum each half of a group in 16 bits, which is safe while the half's length is within this
# bound; `choose_scale` in kernels/prologue.h has the argument.
_MAX_HALF_LENGTH = 179
# The nearest level is read from a table with so many entries for a unit: a search is far slower.
_TABLE_STEPS = 2048


@dataclass(frozen=True, slots=True)
class Int8Matrix:
    values: Tensor  # int8 [outputs, groups, GROUP]
    scales: Tensor  # bfloat16 [outputs, groups]
    inputs: int

    def restore(self) -> Tensor:
        return (self.values * self.scales.float()[..., None]).flatten(1)[:, : self.inputs]


def choose_storage(weight: Matrix, weights: Weights, role: Role) -> Weights:
    """How one matrix is held when the model's are to be `weights`."""
    is_so_already = isinstance(weight, FourBitMatrix) and weight.code.value == weights.value
    if weights in (Weights.INT4, Weights.NF4) and role is not Role.DECODER and not is_so_already:
        return Weights.INT8
    return weights


def quantise(weight: Tensor) -> Int8Matrix:
    groups = _cut(weight, GROUP)
    # [outputs, groups, 8, half, 2] -> the length of the longer half
    lengths = groups.square().unflatten(2, (-1, 4)).sum(2).unflatten(2, (2, 2)).sum(3).amax(2).sqrt()
    smallest = torch.maximum(groups.abs().amax(2) / 127, lengths / _MAX_HALF_LENGTH).clamp(min=1e-18)
    scales = _round_up_to_bfloat16(smallest)
    return Int8Matrix((groups / scales.float()[..., None]).round_().to(torch.int8), scales, weight.shape[1])


def to_four_bits(weight: Matrix, code: Code, block_size: int) -> FourBitMatrix:
    """A matrix that is in this code already keeps its codes, its scales and its blocks."""
    if isinstance(weight, FourBitMatrix) and weight.code is code:
        return weight
    blocks = _cut(as_floats(weight), block_size)
    highest, lowest = blocks.amax(2, keepdim=True), blocks.amin(2, keepdim=True)
    # Scales have a sign, which turns a block's largest weight to the side that has more levels.
    peaks = torch.where(highest > -lowest, highest, lowest)
    codes, levels = _nearest(code, blocks / peaks.masked_fill_(peaks == 0, 1))
    # With the codes chosen, least squares gives a better scale than the peak did.
    scales = torch.linalg.vecdot(levels, blocks) / torch.linalg.vecdot(levels, levels).clamp_(min=1)
    pairs = codes.flatten(1).view(torch.int16)
    packed = (pairs << 4 | pairs >> 8).to(torch.uint8)
    return FourBitMatrix(code, packed, scales.bfloat16().float(), weight.shape[1])


def _nearest(code: Code, ratios: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the levels for weights over their peaks. It overwrites `ratios`."""
    if code is Code.INT4:
        levels = ratios.mul_(-8).round_().clamp_(max=7)
        return (levels + 8).to(torch.uint8), levels
    ordered, order = code.levels.sort()
    centres = (torch.arange(2 * _TABLE_STEPS + 1) + 0.5) / _TABLE_STEPS - 1
    nearest = torch.bucketize(centres, (ordered[1:] + ordered[:-1]) / 2)
    entries = ratios.add_(1).mul_(_TABLE_STEPS).int().clamp_(0, 2 * _TABLE_STEPS).flatten()
    codes = order[nearest].to(ratios.device, torch.uint8).index_select(0, entries)
    levels = ordered[nearest].to(ratios.device).index_select(0, entries)
    return codes.view_as(ratios), levels.view_as(ratios)


def _cut(weight: Tensor, size: int) -> Tensor:
    """[outputs, inputs] -> float32 [outputs, groups, size], padded with zeros. It may be a view."""
    weight = weight.detach().float().contiguous()
    if padding := -weight.shape[1] % size:
        weight = functional.pad(weight, (0, padding))
    return weight.view(len(weight), -1, size)


def _round_up_to_bfloat16(positive: Tensor) -> Tensor:
    return ((positive.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32).bfloat16()
