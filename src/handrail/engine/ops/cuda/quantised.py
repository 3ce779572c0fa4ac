"""Products with int8 and 4-bit matrices.

A few rows are multiplied as the codes are read. For many, restoring the floats once costs little beside
cuBLAS's product with them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from handrail.core.specs import Weights
from handrail.engine.ops.cuda import quantised_kernels as kernels
from handrail.engine.ops.cuda.launch import Card, card_of
from handrail.engine.ops.matrices import Codebook, FourBitMatrix, Matrix
from handrail.engine.ops.quantise import Int8Matrix, quantise_in_pieces

MAX_RESTORED_WEIGHTS = 2**26
_MOST_PARTS = 16


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    programs: int  # for each processor. The inputs are divided into parts until there are about so many.
    weights_first: bool = False


def choose_tiling(card: Card, dtype: torch.dtype, is_int8: bool, row_count: int) -> Tiling | None:
    """None if the matrix is better restored."""
    if dtype is torch.float32 or card.capability < (8, 0):  # Triton uses no tensor cores for these
        return Tiling(4, 64, 64, 4, 2, 4) if row_count <= 16 else None
    if row_count <= 16:
        return Tiling(16, 128, 128, 4, 3, 3)
    if row_count <= 32:
        return Tiling(32, 128, 128, 4, 3, 2)
    return Tiling(64, 128, 64, 4, 3, 2) if row_count <= 192 else None


def pack_product(weight: Matrix, storage: Weights, device: torch.device) -> "QuantisedProduct":
    """Codes that are kept, and are on the device already, are not copied."""
    if isinstance(weight, FourBitMatrix) and storage.value in (Weights.EXACT.value, weight.code.value):
        kept = weight.to(device)
        return QuantisedProduct(kept.codes.contiguous(), kept.scales.contiguous(), kept.code, kept.inputs)
    pieces = quantise_in_pieces(weight, storage, device)
    codes = torch.cat([one.values.flatten(1) if isinstance(one, Int8Matrix) else one.codes for one in pieces])
    scales = torch.cat([one.scales.bfloat16() for one in pieces])  # to which they are rounded already
    code = None if storage is Weights.INT8 else Codebook(storage.value)
    return QuantisedProduct(codes, scales, code, weight.shape[1])


class QuantisedProduct:
    def __init__(self, codes: Tensor, scales: Tensor, code: Codebook | None, inputs: int) -> None:
        """code: None for int8."""
        self.codes, self.scales, self.code, self.inputs = codes, scales, code, inputs
        self.levels = None if code is None else code.levels.to(codes.device)
        self.block_size = codes.shape[1] * (1 if code is None else 2) // scales.shape[1]

    def __call__(self, rows: Tensor, out: Tensor, added: Tensor | None) -> None:
        tiling = choose_tiling(card_of(rows.device), rows.dtype, self.code is None, len(rows))
        if tiling is None:
            self.restore_and_multiply(rows, out, added)
        elif len(rows):
            self.multiply(rows, out, added, tiling)

    def multiply(self, rows: Tensor, out: Tensor, added: Tensor | None, tiling: Tiling) -> None:
        row_count, outputs = out.shape
        tiles = (_tile_count(row_count, tiling.rows), _tile_count(outputs, tiling.outputs))
        wanted = card_of(rows.device).processors * tiling.programs // (tiles[0] * tiles[1])
        all_steps = _tile_count(self.inputs, tiling.inputs)
        steps = _tile_count(all_steps, min(max(wanted, 1), _MOST_PARTS))
        parts = _tile_count(all_steps, steps)
        sums = rows.new_empty((parts, row_count, outputs) if parts > 1 else 1, dtype=torch.float32)
        # A flag in place of None, which would be compiled apart.
        terms = out if added is None else added
        result = (
            out,
            out.stride(0),
            terms,
            terms.stride(0) if terms.dim() == 2 else 0,
            int(added is not None),
        )
        kernels.multiply[(*tiles, parts)](
            *(rows, self.codes, self.scales, self.levels, sums, *result),
            *(row_count, outputs, self.inputs, self.codes.shape[1], self.scales.shape[1], steps),
            *(
                self.block_size,
                self.lookup(rows),
                tiling.rows,
                tiling.outputs,
                tiling.inputs,
                tiling.weights_first,
            ),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if parts > 1:
            grid = (row_count, _tile_count(outputs, 512))
            kernels.add_parts[grid](sums, *result, outputs, parts, _MOST_PARTS, 512)

    def restore_and_multiply(self, rows: Tensor, out: Tensor, added: Tensor | None) -> None:
        # Whole tiles of cuBLAS's, and aligned.
        most = min(len(self.codes), max(1, MAX_RESTORED_WEIGHTS // self.inputs // 256) * 256)
        scratch = rows.new_empty(most, self.inputs)
        for first in range(0, len(self.codes), most):
            chosen = slice(first, first + most)
            codes, scales = self.codes[chosen], self.scales[chosen]
            piece = scratch[: len(codes)]
            kernels.restore[_tile_count(len(piece), 8), _tile_count(self.inputs, 512)](
                *(codes, scales, self.levels, piece),
                *(
                    *piece.shape,
                    codes.shape[1],
                    scales.shape[1],
                    self.block_size,
                    self.lookup(rows),
                    8,
                    512,
                ),
            )
            if added is None:
                torch.mm(rows, piece.T, out=out[:, chosen])
            else:
                torch.addmm(added[..., chosen], rows, piece.T, out=out[:, chosen])

    def lookup(self, rows: Tensor) -> str | None:
        if self.code is None or rows.dtype is torch.float32 or rows.is_cpu:  # the interpreter runs no PTX
            return None
        if rows.dtype is torch.bfloat16 and card_of(rows.device).capability < (8, 0):  # it has no such `fma`
            return None
        return kernels.lookup_assembly(self.code, rows.dtype)


def _tile_count(count: int, tile: int) -> int:
    return -(-count // tile)
