"""Cuts a step's spans into the tiles of `attention`, in a shape that suits the card."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from handrail.engine.blocks import BLOCK_TOKENS, Span
from handrail.engine.ops.cuda.launch import Card
from handrail.engine.ops.interface import Heads

_SHORT_SPAN = 64  # tokens; a longer one fills wide tiles
_Tile = tuple[int, int, int, int]


class TileShape(NamedTuple):
    lines: int
    keys: int
    warps: int
    stages: int


# The fastest first. Without matrix units, a large product takes minutes to compile.
_SMALL_SHAPES = (TileShape(16, 32, 4, 2), TileShape(16, 32, 4, 1), TileShape(16, 16, 4, 1))
_NARROW_SHAPES = (TileShape(16, 64, 4, 3), TileShape(16, 64, 4, 2))
_WIDE_SHAPES = (TileShape(128, 64, 8, 3), TileShape(64, 64, 4, 2), TileShape(64, 32, 4, 2))


def choose_shapes(card: Card, heads: Heads, dtype: torch.dtype) -> tuple[TileShape, TileShape]:
    """For narrow tiles and for wide ones."""
    has_matrix_units = card.capability >= (8, 0) and dtype.itemsize == 2
    line_bytes = padded_size(heads) * (dtype.itemsize if has_matrix_units else 4)
    group = triton.next_power_of_2(heads.query_count // heads.kv_count)

    def choose(fast: Sequence[TileShape]) -> TileShape:
        for shape in (*(fast if has_matrix_units else ()), *_SMALL_SHAPES):
            lines, keys = max(shape.lines, group), shape.keys
            if (lines + 2 * keys * shape.stages) * line_bytes + 4 * lines * keys <= card.shared_bytes:
                break
        return shape._replace(lines=lines)

    return choose(_NARROW_SHAPES), choose(_WIDE_SHAPES)


def padded_size(heads: Heads) -> int:
    return max(int(triton.next_power_of_2(heads.size)), 16)


class DeviceTiles(NamedTuple):
    """All int32."""

    slots: Tensor  # [rows]: where each row's key and value go
    narrow: Tensor  # [tiles, 4]
    wide: Tensor
    tables: Tensor

    @classmethod
    def within(cls, numbers: Tensor, row_count: int, narrow_count: int, wide_count: int) -> "DeviceTiles":
        """Each part starts on 16 bytes, or Triton would compile the kernels again for it."""
        sizes = [row_count + -row_count % 4, 4 * narrow_count, 4 * wide_count]
        slots, narrow, wide, tables = numbers.split([*sizes, len(numbers) - sum(sizes)])
        return cls(slots, narrow.view(narrow_count, 4), wide.view(wide_count, 4), tables)


@dataclass(frozen=True, slots=True)
class StepTiles:
    slots: list[int]
    narrow: list[_Tile]
    wide: list[_Tile]
    tables: list[int]

    @classmethod
    def cut(cls, spans: Sequence[Span], narrow_rows: int, wide_rows: int, causal: bool = True) -> "StepTiles":
        tiles = cls([], [], [], [])
        for span in spans:
            if not causal:
                tiles.tables.append(span.end)  # the kernel finds it just before the blocks
            row, table = len(tiles.slots) - span.start, len(tiles.tables)
            kind, most = (
                (tiles.narrow, narrow_rows) if span.length <= _SHORT_SPAN else (tiles.wide, wide_rows)
            )
            kind += [
                (row + at, min(most, span.end - at), at, table) for at in range(span.start, span.end, most)
            ]
            places = (divmod(at, BLOCK_TOKENS) for at in range(span.start, span.end))
            tiles.slots.extend([span.blocks[block] * BLOCK_TOKENS + slot for block, slot in places])
            tiles.tables.extend(span.blocks)
        tiles.wide.sort(key=lambda tile: -tile[2])  # the longest first, so that all end together
        return tiles

    def pack(self, row_count: int, narrow_count: int) -> NDArray[np.int32]:
        """For `DeviceTiles.within`, padded with rows and tiles that do nothing."""
        numbers = self.slots + [-1] * (row_count + -row_count % 4 - len(self.slots))
        numbers += chain(*self.narrow, [0] * 4 * (narrow_count - len(self.narrow)), *self.wide)
        return np.array(numbers + self.tables, np.int32)
