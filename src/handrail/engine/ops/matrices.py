"""A weight matrix is a tensor of floats, or 4-bit codes with a scale for each block of a row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from math import gcd

import torch
from torch import Tensor

from handrail.engine.ops.devices import upload


class Codebook(Enum):
    """What the sixteen values of four bits stand for."""

    INT4 = "int4"
    NF4 = "nf4"
    FP4 = "fp4"  # bitsandbytes' own
    E2M1 = "e2m1"  # of MXFP4 and NVFP4

    @property
    def levels(self) -> Tensor:
        return torch.tensor(_LEVELS[self], dtype=torch.float32)


# NF4's levels are quantiles of a normal distribution. Its format and FP4's fix these numbers.
_NF4_BELOW_ZERO = (1.0, 0.6961928, 0.52507305, 0.3949175, 0.28444138, 0.18477343, 0.091050036)
_NF4_FROM_ZERO = (0.0, 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)
_FP4_TWELFTHS = (0, 1 / 16, 8, 12, 4, 6, 2, 3)
_LEVELS: dict[Codebook, Sequence[float]] = {
    Codebook.INT4: range(-8, 8),
    Codebook.NF4: (*(-level for level in _NF4_BELOW_ZERO), *_NF4_FROM_ZERO),
    Codebook.FP4: [sign * level / 12 for sign in (1, -1) for level in _FP4_TWELFTHS],
    Codebook.E2M1: [sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)],
}


@dataclass(frozen=True, slots=True)
class FourBitMatrix:
    """A weight is the level of its code times the scale of its block. A block is a multiple of 32 inputs."""

    code: Codebook
    codes: Tensor  # uint8 [outputs, blocks * block_size / 2]; the earlier of a pair is in the high bits
    scales: Tensor  # float32 [outputs, blocks]
    inputs: int  # the last block may reach beyond them

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.codes), self.inputs))

    @property
    def block_size(self) -> int:
        return 2 * self.codes.shape[1] // self.scales.shape[1]

    def scales_for(self, block_size: int) -> Tensor:
        """The same scales over smaller blocks."""
        return self.scales.repeat_interleave(self.block_size // block_size, dim=1)

    def split(self, outputs: int) -> list["FourBitMatrix"]:
        pieces = zip(self.codes.split(outputs), self.scales.split(outputs), strict=True)
        return [replace(self, codes=codes, scales=scales) for codes, scales in pieces]

    def to(self, device: torch.device) -> "FourBitMatrix":
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def restore(self) -> Tensor:
        blocks = look_up(self.code, self.codes).view(*self.scales.shape, -1)
        return blocks.mul_(self.scales[..., None]).flatten(1)[:, : self.inputs]


Matrix = Tensor | FourBitMatrix


def look_up(code: Codebook, codes: Tensor) -> Tensor:
    """Bytes of two codes each -> their levels: float32 [2 * bytes]."""
    pairs = upload(torch.cartesian_prod(code.levels, code.levels), codes.device)
    return pairs.index_select(0, codes.flatten().int()).flatten()


def as_floats(matrix: Matrix) -> Tensor:
    return matrix.restore() if isinstance(matrix, FourBitMatrix) else matrix


def stack_matrices(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix with the outputs of all. No value changes, so matrices of different kinds become floats."""
    if len(matrices) == 1:
        return matrices[0]
    coded = [matrix for matrix in matrices if isinstance(matrix, FourBitMatrix)]
    if len(coded) < len(matrices) or len({(one.code, one.inputs, one.codes.shape[1]) for one in coded}) > 1:
        return torch.cat([as_floats(matrix) for matrix in matrices])
    block_size = gcd(*(one.block_size for one in coded))
    scales = torch.cat([one.scales_for(block_size) for one in coded])
    return replace(coded[0], codes=torch.cat([one.codes for one in coded]), scales=scales)
