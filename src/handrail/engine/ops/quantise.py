"""Weights as int8, with one scale for each group of 32 inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 32
# The kernels sum each half of a group in 16 bits, which is safe while the half's length is within this
# bound; `quantise` in kernels/prologue.h has the argument.
_MAX_HALF_LENGTH = 179


@dataclass(frozen=True, slots=True)
class Int8Matrix:
    values: Tensor  # int8 [outputs, groups, GROUP]
    scales: Tensor  # bfloat16 [outputs, groups]

    def restore(self, inputs: int) -> Tensor:
        return (self.values * self.scales.float()[..., None]).flatten(1)[:, :inputs]


def quantise(weight: Tensor) -> Int8Matrix:
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    # [outputs, groups, 8, half, 2] -> the length of the longer half
    lengths = groups.square().unflatten(2, (-1, 4)).sum(2).unflatten(2, (2, 2)).sum(3).amax(2).sqrt()
    smallest = torch.maximum(groups.abs().amax(2) / 127, lengths / _MAX_HALF_LENGTH).clamp(min=1e-18)
    scales = _round_up_to_bfloat16(smallest)
    return Int8Matrix((groups / scales.float()[..., None]).round_().to(torch.int8), scales)


def _round_up_to_bfloat16(positive: Tensor) -> Tensor:
    return ((positive.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32).bfloat16()
