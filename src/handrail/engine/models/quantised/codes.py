"""What the formats share: codes packed into words, and a weight that is (code - zero point) * scale.

Each function raises ValueError for tensors that do not fit together.
"""

from math import lcm

import torch
from torch import Tensor
from torch.nn import functional

from handrail.engine.ops.matrices import Codebook, FourBitMatrix, Matrix, look_up
from handrail.engine.ops.quantise import GROUP


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, words] -> uint8 [rows, codes]. A row is one stream of bits, the lowest first."""
    if words.dtype != torch.int32 or words.dim() != 2:
        raise ValueError(f"its codes are {words.dtype} {list(words.shape)}, not a matrix of int32")
    runs, span = words.contiguous().flatten().view(torch.uint8).view(len(words), -1), lcm(bits, 8)
    if span > 8:  # codes lie across bytes
        runs = (runs.unflatten(1, (-1, span // 8)).int() << torch.arange(0, span, 8)).sum(2)
    codes = [(runs >> shift & (1 << bits) - 1).to(torch.uint8) for shift in range(0, span, bits)]
    return torch.stack(codes, dim=2).flatten(1)


def scale_codes(
    codes: Tensor, scales: Tensor, zeros: Tensor | None = None, block: tuple[int, int] | None = None
) -> Matrix:
    """codes: integers or floats [..., outputs, inputs]. scales, zeros: for all, each row or each block."""
    *stack, outputs, inputs = codes.shape
    if scales.dim() < codes.dim():
        scales = scales.reshape(*stack, -1, 1)
    rows, columns = scales.shape[-2:]
    if block is None or (rows, columns) != (-(-outputs // block[0]), -(-inputs // block[1])):
        if not rows * columns or outputs % rows or inputs % columns or list(scales.shape[:-2]) != stack:
            raise ValueError(f"scales of the shape {list(scales.shape)} do not cover {list(codes.shape)}")
        block = outputs // rows, inputs // columns
    values = codes.to(torch.float32 if codes.is_floating_point() else torch.int16, copy=True)
    if any(padding := (0, columns * block[1] - inputs, 0, rows * block[0] - outputs)):
        values = functional.pad(values, padding)
    blocks = values.reshape(*stack, rows, block[0], columns, block[1])
    if zeros is not None:
        blocks -= zeros.to(blocks.dtype).reshape(*stack, rows, 1, columns, 1)
    if not codes.is_floating_point() and not stack and block[1] % GROUP == 0 and _fits_four_bits(blocks):
        pairs = (blocks.view(rows * block[0], -1, 2)[:outputs] + 8).to(torch.uint8)
        each_row = scales.float().repeat_interleave(block[0], dim=0)[:outputs]
        return FourBitMatrix(Codebook.INT4, pairs[..., 0] << 4 | pairs[..., 1], each_row, inputs)
    blocks = blocks.float().mul_(scales.float()[..., None, :, None])
    return blocks.reshape(values.shape)[..., :outputs, :inputs].contiguous()


def scale_groups(codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor) -> Matrix:
    """As `scale_codes`, where `groups` [inputs] gives each input its column of the scales."""
    inputs, columns = codes.shape[1], scales.shape[1]
    if groups.shape != (inputs,) or not 0 <= groups.min() <= groups.max() < columns:
        raise ValueError(f"its g_idx does not put {inputs} inputs into {columns} groups")
    if zeros is not None and zeros.shape != scales.shape:
        raise ValueError("its zero points and its scales have different shapes")
    if inputs % columns == 0 and (groups == torch.arange(inputs) // (inputs // columns)).all():
        return scale_codes(codes, scales, zeros)
    values = codes.float() if zeros is None else codes.float().sub_(zeros.index_select(1, groups.int()))
    return values.mul_(scales.index_select(1, groups.int())).contiguous()


def scale_e2m1(pairs: Tensor, scales: Tensor) -> Matrix:
    """pairs: uint8 [outputs, inputs / 2] of 4-bit floats, the earlier in the low bits."""
    if pairs.dtype != torch.uint8 or pairs.dim() != 2:
        raise ValueError(f"its codes are {pairs.dtype} {list(pairs.shape)}, not a matrix of bytes")
    codes, inputs = pairs << 4 | pairs >> 4, 2 * pairs.shape[1]
    if scales.shape == (len(pairs), inputs / GROUP):
        return FourBitMatrix(Codebook.E2M1, codes, scales.float(), inputs)
    return scale_codes(look_up(Codebook.E2M1, codes).view(-1, inputs), scales)


def float_scales(stored: Tensor) -> Tensor:
    """A byte is an exponent (E8M0)."""
    if stored.dtype == torch.uint8:
        return stored.view(torch.float8_e8m0fnu).float()
    if not stored.is_floating_point():
        raise ValueError("its scales are not floats")
    return stored.float()


def _fits_four_bits(values: Tensor) -> bool:
    lowest, highest = values.aminmax()
    return bool(lowest >= -8 and highest < 8)
