"""Rounds weights to 16, 8 or 4 bits, with one scale for each run of inputs. It needs no sample of data."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from handrail.core.specs import Weights
from handrail.engine.ops.interface import Role
from handrail.engine.ops.matrices import Codebook, FourBitMatrix, Matrix, as_floats

GROUP = 32
SEGMENT = 8 * GROUP
# A quantised matrix is never whole in floats: it is made, and restored, in pieces of so many weights.
PIECE_WEIGHTS = 2**23
# A row's segment has a length of 32,768 at most, so with this one their dot product stays below 2**31.
_MAX_SEGMENT_LENGTH = 65500
_MAX_INT16 = 2**14 - 1  # as in kernels/kernels.h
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
    if role is Role.ROUTER:
        return Weights.EXACT
    is_so_already = isinstance(weight, FourBitMatrix) and weight.code.value == weights.value
    is_plain = role in (Role.DECODER, Role.ENCODER_QKV)
    takes_four_bits = is_plain or (role is Role.SENSITIVE and weights is Weights.INT4)
    if weights in (Weights.INT4, Weights.NF4) and not takes_four_bits and not is_so_already:
        return Weights.INT8
    return weights


def quantise_in_pieces(
    weight: Matrix, storage: Weights, device: torch.device
) -> list[Int8Matrix | FourBitMatrix]:
    """Each piece has some of the outputs. EXACT is only for a matrix that is in four bits already."""
    pieces = (piece.to(device) for piece in weight.split(max(1, PIECE_WEIGHTS // weight.shape[1])))
    if storage is Weights.INT8:
        return [quantise(as_floats(piece)) for piece in pieces]
    if isinstance(weight, FourBitMatrix) and storage is Weights.EXACT:
        code = weight.code
    else:
        code = Codebook(storage.value)
    return [to_four_bits(piece, code, GROUP) for piece in pieces]


def quantise(weight: Tensor) -> Int8Matrix:
    groups = _cut(weight, GROUP)
    # [outputs, groups, 8, half, 2] -> the length of the longer half
    lengths = groups.square().unflatten(2, (-1, 4)).sum(2).unflatten(2, (2, 2)).sum(3).amax(2).sqrt()
    smallest = torch.maximum(groups.abs().amax(2) / 127, lengths / _MAX_HALF_LENGTH).clamp(min=1e-18)
    scales = _round_up(smallest, kept_bits=7).bfloat16()
    return Int8Matrix((groups / scales.float()[..., None]).round_().to(torch.int8), scales, weight.shape[1])


def to_int16(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int16 [outputs, segments, SEGMENT], and bfloat16 scales [outputs, segments].

    A scale is a power of two, so a 16-bit float keeps its value unless it is tiny beside its neighbours.
    """
    segments = _cut(weight, SEGMENT)
    lengths = torch.linalg.vector_norm(segments, dim=2)
    smallest = torch.maximum(_peaks(segments) / _MAX_INT16, lengths / _MAX_SEGMENT_LENGTH)
    scales = _round_up(smallest.clamp_(min=1e-18), kept_bits=0)
    return (segments / scales[..., None]).round_().to(torch.int16), scales.bfloat16()


def to_rotated_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """As `to_int16`, in 8 bits, of the weights that suit rows whose groups were multiplied by `hadamard`."""
    segments = _cut((_cut(weight, GROUP) @ (hadamard() / GROUP)).flatten(1), SEGMENT)
    scales = _round_up((_peaks(segments) / 127).clamp_(min=1e-18), kept_bits=7)
    return segments.div_(scales[..., None]).round_().to(torch.int8), scales.bfloat16()


@cache
def hadamard() -> Tensor:
    """[GROUP, GROUP] of 1 and -1, as `rotate_group` in kernels/segments.h. Its rows are orthogonal."""
    flips = [(row & row >> 1 & 0b101).bit_count() for row in range(GROUP)]
    signs = [
        [(-1) ** (flips[row] + (row & column).bit_count()) for column in range(GROUP)] for row in range(GROUP)
    ]
    return torch.tensor(signs, dtype=torch.float32, device="cpu")


def to_four_bits(weight: Matrix, code: Codebook, block_size: int) -> FourBitMatrix:
    """A matrix that is in this code already keeps its codes, its scales and its blocks."""
    if isinstance(weight, FourBitMatrix) and weight.code is code:
        return weight
    blocks = _cut(as_floats(weight), block_size)
    peaks = signed_peaks(blocks, 2)
    codes, levels = _nearest(code, blocks / peaks.masked_fill_(peaks == 0, 1))
    # With the codes chosen, least squares gives a better scale than the peak did.
    scales = torch.linalg.vecdot(levels, blocks) / torch.linalg.vecdot(levels, levels).clamp_(min=1)
    pairs = codes.flatten(1).view(torch.int16)
    packed = (pairs << 4 | pairs >> 8).to(torch.uint8)
    return FourBitMatrix(code, packed, scales.bfloat16().float(), weight.shape[1])


def signed_peaks(weights: Tensor, dim: int) -> Tensor:
    """The largest in size along `dim`. As a scale, its sign turns it to the side that has more levels."""
    highest, lowest = weights.amax(dim, keepdim=True), weights.amin(dim, keepdim=True)
    return torch.where(highest > -lowest, highest, lowest)


def _nearest(code: Codebook, ratios: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the levels for weights over their peaks. It overwrites `ratios`."""
    if code is Codebook.INT4:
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


def _peaks(runs: Tensor) -> Tensor:
    return torch.maximum(runs.amax(2), -runs.amin(2))


def _round_up(positive: Tensor, kept_bits: int) -> Tensor:
    """To a float32 with so many bits after the leading one; bfloat16 has 7."""
    dropped = (1 << 23 - kept_bits) - 1
    positive = positive.nan_to_num(torch.inf, torch.inf)  # a NaN's bits would carry over into a zero
    return ((positive.view(torch.int32) + dropped) & ~dropped).view(torch.float32)
