"""Lays a matrix out in the order in which the kernels read it. kernels/kernels.h defines the layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from handrail.core.specs import Weights
from handrail.engine.ops.interface import LowRankPart
from handrail.engine.ops.quantise import GROUP, quantise

PANEL = 32
_STRIP = 16
# Packing so many outputs at a time keeps the temporaries small, and in the cache.
_OUTPUTS_AT_ONCE = 8 * PANEL


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    format: Format
    data: Tensor  # uint8 [panels, groups, bytes]


def pack(weight: Tensor, weights: Weights) -> PackedMatrix:
    parts = weight.split(_OUTPUTS_AT_ONCE)
    if weights is Weights.INT8:
        layout = Format.INT8
    elif all(torch.equal(part.bfloat16().to(part.dtype), part) for part in parts):
        layout = Format.BFLOAT16
    else:
        layout = Format.FLOAT32
    return PackedMatrix(layout, torch.cat([_pack_part(part, layout) for part in parts]))


def pack_update(parts: Sequence[LowRankPart], inputs: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `parts`, `down` and `up` of an `Update`."""
    table, downs, ups = [], [torch.empty(0, inputs)], [torch.empty(0, PANEL)]
    for part in parts:
        first_panel, before = divmod(part.first_output, PANEL)
        up = functional.pad(part.up.detach().cpu(), (0, 0, before, -(before + len(part.up)) % PANEL))
        panels = up.unflatten(0, (-1, PANEL)).transpose(1, 2)
        first_rank, first_line = sum(map(len, downs)), sum(map(len, ups))
        table.append((first_panel, first_panel + len(panels), first_rank, len(part.down), first_line))
        downs.append(part.down.detach().cpu())
        ups.append(panels.flatten(0, 1))
    down = torch.cat(downs)
    down = functional.pad(down, (0, 0, 0, -len(down) % _STRIP))
    strips = down.reshape(len(down) // _STRIP, _STRIP, inputs).transpose(1, 2).contiguous()
    return torch.tensor(table, dtype=torch.int32), strips, torch.cat(ups)


def _pack_part(weight: Tensor, layout: Format) -> Tensor:
    outputs, inputs = weight.shape
    weight = functional.pad(weight, (0, -inputs % GROUP, 0, -outputs % PANEL))
    if layout is Format.FLOAT32:
        return _interleave(weight.float(), GROUP, run=1)
    if layout is Format.BFLOAT16:
        return _interleave(weight.bfloat16(), GROUP, run=2)
    matrix = quantise(weight)
    unsigned = matrix.values.flatten(1).view(torch.uint8) ^ 128
    return torch.cat([_interleave(unsigned, GROUP, run=4), _interleave(matrix.scales, 1, run=1)], dim=2)


def _interleave(matrix: Tensor, group: int, run: int) -> Tensor:
    """[outputs, inputs] -> the bytes of [panels, groups, group / run, PANEL, run]"""
    split = matrix.reshape(len(matrix) // PANEL, PANEL, -1, group // run, run)
    return split.permute(0, 2, 3, 1, 4).flatten(2).contiguous().view(torch.uint8)
