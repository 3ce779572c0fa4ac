"""Lays a matrix out in the order in which the kernels read it. kernels/kernels.h defines the layouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from math import ceil

import torch
from torch import Tensor
from torch.nn import functional

from handrail.core.specs import Weights
from handrail.engine.ops.experts import UnreadStack
from handrail.engine.ops.interface import LowRankPart
from handrail.engine.ops.matrices import Codebook, FourBitMatrix, Matrix, as_floats
from handrail.engine.ops.memory import reserve
from handrail.engine.ops.quantise import GROUP, SEGMENT, quantise, to_four_bits, to_int16, to_rotated_int8

PANEL = 32
_STRIP = 16
_STREAMS = 4
# Packing so many outputs at a time keeps the temporaries small, and in the cache.
_OUTPUTS_AT_ONCE = 8 * PANEL
_CPU = torch.device("cpu")


class PackedFormat(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2
    INT4 = 3
    BYTE_CODED = 4
    FLOAT_CODED = 5
    INT16 = 6
    ROTATED_INT8 = 7
    SHIFTED = 8


_PACK_BYTES = {
    PackedFormat.FLOAT32: PANEL * GROUP * 4,
    PackedFormat.BFLOAT16: PANEL * GROUP * 2,
    PackedFormat.INT8: PANEL * (GROUP + 2),
    PackedFormat.INT4: PANEL * (GROUP // 2 + 2),
    PackedFormat.BYTE_CODED: PANEL * (GROUP // 2 + 2),
    PackedFormat.FLOAT_CODED: PANEL * (GROUP // 2 + 4),
    PackedFormat.INT16: PANEL * GROUP * 2,
    PackedFormat.ROTATED_INT8: PANEL * GROUP,
    PackedFormat.SHIFTED: PANEL * GROUP * 3 // 2,
}
_SEGMENT_ROUNDINGS = {
    PackedFormat.INT16: to_int16,
    PackedFormat.SHIFTED: to_int16,
    PackedFormat.ROTATED_INT8: to_rotated_int8,
}


@dataclass(frozen=True, slots=True)
class CpuTraits:
    """What a layout depends on."""

    saturates: bool = False  # it sums pairs of byte products in 16 bits
    shifts: bool = False  # one instruction shifts each 16-bit lane by its own count


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    format: PackedFormat
    data: Tensor  # uint8: [streams, packs, bytes], and then the scales of any segments
    levels: Tensor | None  # of the two coded formats


def pack(
    weight: Matrix | UnreadStack,
    storage: Weights,
    cpu: CpuTraits,
    allocate: Callable[[int], Tensor] = reserve,
) -> PackedMatrix:
    layout, code = _choose_format(weight, storage, cpu)
    panels, groups = ceil(weight.shape[0] / PANEL), ceil(weight.shape[1] / GROUP)
    segments = ceil(weight.shape[1] / SEGMENT) if layout in _SEGMENT_ROUNDINGS else 0
    stream_bytes = ceil(panels * groups / _STREAMS) * _PACK_BYTES[layout]
    data = allocate(_STREAMS * stream_bytes + panels * segments * PANEL * 2)
    streams = data[: _STREAMS * stream_bytes].view(_STREAMS, -1, _PACK_BYTES[layout])
    scales = data[_STREAMS * stream_bytes :].view(panels, segments, PANEL * 2)
    step = _OUTPUTS_AT_ONCE // PANEL
    places = zip(streams.split(step * groups // _STREAMS, dim=1), scales.split(step), strict=True)
    for part, (own_packs, own_scales) in zip(weight.split(_OUTPUTS_AT_ONCE), places, strict=True):
        if segments:
            packs, own_scales[:] = _pack_segments(as_floats(part.to(_CPU)), layout)
        else:
            packs = _pack_groups(part.to(_CPU), layout, code)
        own_packs.copy_(_deal(packs))
    return PackedMatrix(layout, data, None if code is None or layout is PackedFormat.INT4 else code.levels)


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


def _choose_format(
    weight: Matrix | UnreadStack, storage: Weights, cpu: CpuTraits
) -> tuple[PackedFormat, Codebook | None]:
    if storage is Weights.INT8:
        return PackedFormat.INT8 if cpu.saturates else PackedFormat.ROTATED_INT8, None
    if storage is Weights.INT4:
        return PackedFormat.INT4, Codebook.INT4
    if storage is Weights.NF4:
        return PackedFormat.BYTE_CODED, Codebook.NF4
    assert not isinstance(weight, UnreadStack), "the other formats depend on all the values"
    if isinstance(weight, FourBitMatrix):
        return PackedFormat.FLOAT_CODED, weight.code
    if storage is Weights.AUTO:
        return PackedFormat.SHIFTED if cpu.shifts and _fits_bfloat16(weight) else PackedFormat.INT16, None
    return PackedFormat.BFLOAT16 if _fits_bfloat16(weight) else PackedFormat.FLOAT32, None


def _fits_bfloat16(weight: Tensor) -> bool:
    return weight.dtype is torch.bfloat16 or all(
        torch.equal(part.bfloat16().to(part.dtype), part) for part in weight.split(_OUTPUTS_AT_ONCE)
    )


def _pack_segments(weight: Tensor, layout: PackedFormat) -> tuple[Tensor, Tensor]:
    """The packs, and the scales."""
    outputs, inputs = weight.shape
    values, scales = _SEGMENT_ROUNDINGS[layout](functional.pad(weight, (0, 0, 0, -outputs % PANEL)))
    values = values.flatten(1)[:, : inputs + -inputs % GROUP]
    if layout is PackedFormat.ROTATED_INT8:
        values = values.view(torch.uint8) ^ 128
    packs = _interleave(values.view(torch.int32), GROUP * values.itemsize // 4, run=1)
    return _shift(packs) if layout is PackedFormat.SHIFTED else packs, _interleave(scales, 1, run=1)


def _shift(packs: Tensor) -> Tensor:
    """Int16Weights -> ShiftedWeights; the inverse of `unpack_line` in kernels/segments.h."""
    values = packs.view(torch.int16).unflatten(2, (-1, 4, 2 * PANEL))
    exponents = (values.abs().bfloat16().view(torch.int16) >> 7) - 127
    shifts = (14 - exponents).clamp_(max=7)
    codes: Tensor = values << shifts | shifts
    lines, last = codes[:, :, :, :3].contiguous(), codes[:, :, :, 3]
    lines[:, :, :, 0] |= last >> 9 & 0x78
    lines[:, :, :, 1] |= last >> 5 & 0x78
    lines[:, :, :, 2] |= last >> 1 & 0x40 | (last & 7) << 3
    return lines.flatten(2).view(torch.uint8)


def _pack_groups(weight: Matrix, layout: PackedFormat, code: Codebook | None) -> Tensor:
    if code is not None:
        return _pack_codes(to_four_bits(weight, code, GROUP), layout)
    outputs, inputs = weight.shape
    weight = functional.pad(as_floats(weight).detach(), (0, -inputs % GROUP, 0, -outputs % PANEL))
    if layout is PackedFormat.FLOAT32:
        return _interleave(weight.float(), GROUP, run=1)
    if layout is PackedFormat.BFLOAT16:
        return _interleave(weight.bfloat16(), GROUP, run=2)
    matrix = quantise(weight)
    unsigned = matrix.values.flatten(1).view(torch.uint8) ^ 128
    return torch.cat([_interleave(unsigned, GROUP, run=4), _interleave(matrix.scales, 1, run=1)], dim=2)


def _pack_codes(matrix: FourBitMatrix, layout: PackedFormat) -> Tensor:
    groups, padding = -(-matrix.inputs // GROUP), (0, 0, 0, -len(matrix.codes) % PANEL)
    codes = functional.pad(matrix.codes[:, : groups * GROUP // 2], padding)
    scales = functional.pad(matrix.scales_for(GROUP)[:, :groups], padding)
    scales = scales if layout is PackedFormat.FLOAT_CODED else scales.bfloat16()
    return torch.cat(
        [_interleave(codes.view(torch.int32), GROUP // 8, run=1), _interleave(scales, 1, run=1)], dim=2
    )


def _deal(part: Tensor) -> Tensor:
    """[panels, groups, bytes] -> [streams, packs, bytes]"""
    packs = part.flatten(0, 1)
    if padding := -len(packs) % _STREAMS:
        packs = functional.pad(packs, (0, 0, 0, padding))
    return packs.view(-1, _STREAMS, part.shape[2]).transpose(0, 1)


def _interleave(matrix: Tensor, group: int, run: int) -> Tensor:
    """[outputs, inputs] -> the bytes of [panels, groups, group / run, PANEL, run]"""
    split = matrix.reshape(len(matrix) // PANEL, PANEL, -1, group // run, run)
    return split.permute(0, 2, 3, 1, 4).flatten(2).contiguous().view(torch.uint8)
