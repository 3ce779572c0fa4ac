"""What a step does to one row, as instructions for kernels/rows.c between calls of the other kernels.

While a step of two rows is traced, each of its tensors has an array of cells of the same shape. A cell says
which number of which value stands there, and for which row. So views and copies need no instruction, and an
operation that would mix the rows, or treat them differently, shows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TRACED_ROWS = 2
Cells = NDArray[np.int64]  # a column times four, plus the row
Columns = NDArray[np.int64]  # the number of a value times 2**32, plus a place in it
Term = Cells | NDArray[np.float32] | float  # the last two are constants
ZERO = TRACED_ROWS  # the cell of padding, which belongs to no row
_SHORT_RUN = 4  # numbers; it is quicker to gather shorter ones first

Operation = IntEnum(
    "Operation",  # as in kernels/kernels.h
    "COPY ADD SUBTRACT MULTIPLY DIVIDE MAXIMUM MINIMUM IS_LESS IS_EQUAL KEEP_IF EXPONENTIAL TANH SIGMOID "
    "SILU EXACT_GELU TANH_GELU SOFTPLUS SQUARE_ROOT SINE COSINE LOGARITHM FLOOR SUM FIND_LARGEST TAKE "
    "NORMALISE",
    start=0,
)


class LoweringError(Exception):
    """Its message completes "the model"."""


@dataclass(frozen=True, slots=True, eq=False)
class GraphNode:
    """Computes one value from others. A value is a vector for each row, and is known by its number."""

    result: int
    sources: Sequence[int]
    # A kernel's stage; or instructions, [runs, target and two operands, column and count].
    work: "Callable[..., None] | Instructions"
    is_pure: bool = True  # it may be left out if nothing reads its result


class Instructions(NamedTuple):
    operation: Operation
    operands: Columns


class RowGraph:
    def __init__(self) -> None:
        self.widths = [1]
        self.constants = {0: np.zeros(1, np.float32)}
        self.nodes: list[GraphNode] = []

    def call(
        self, stage: Callable[..., None], sources: Sequence[Cells], width: int, *, is_pure: bool
    ) -> Cells:
        """The sources have their rows first. Returns [rows, width]."""
        values, result = [self.pack(one) for one in sources], self._add_value(width)
        self.nodes.append(GraphNode(int(result[0] >> 32), values, stage, is_pure))
        return _cells(result)

    def pack(self, cells: Cells) -> int:
        """A value that holds just these numbers, which have their rows first."""
        cells = cells.reshape(TRACED_ROWS, -1)
        if not ((cells & 3 == np.arange(TRACED_ROWS)[:, None]) | (cells == ZERO)).all():
            raise LoweringError("multiplies rows that are not tokens")
        columns = _common(cells >> 2)
        value = int(columns[0] >> 32)
        if value in self.constants or not np.array_equal(columns, self._columns_of(value)):
            value = int(self._map(Operation.COPY, columns)[0] >> 32)
        return value

    def map(self, operation: Operation, *terms: Term) -> Cells:
        """Number by number, with broadcasting."""
        arrays = np.broadcast_arrays(*(np.float32(one) if np.isscalar(one) else one for one in terms))  # type: ignore[arg-type]
        if not (traced := [one.ravel() for one in arrays if one.dtype == np.int64]):
            raise LoweringError("computes with constants where tokens were expected")
        order = _order_by_row(np.stack(traced, axis=1))
        operands = [self._columns(one.ravel()[order]) for one in arrays]
        return _scatter(self._map(operation, *operands), order).reshape(arrays[0].shape)

    def reduce(
        self, operation: Operation, cells: Cells, count: int = 1, places: Cells | None = None
    ) -> Cells:
        """Each vector along the last axis gives so many numbers. TAKE needs their places."""
        size, vectors = cells.shape[-1], cells.reshape(-1, cells.shape[-1])
        both = vectors if places is None else np.hstack([vectors, places.reshape(-1, count)])
        order = _order_by_row(both)
        columns = _common(both[order] >> 2)
        first = self._adjacent(columns[:, :size])
        second = (first, size) if places is None else (self._adjacent(columns[:, size:]), count)
        result = self._add_value(len(first) * count)
        self._emit(operation, (result[::count], count), (first, size), second)
        return _scatter(result.reshape(-1, count), order).reshape(*cells.shape[:-1], count)

    def normalise(self, cells: Cells, constants: NDArray[np.float32]) -> Cells:
        """Each vector along the last axis. The constants are the weight, the bias and then the epsilon."""
        size, vectors = cells.shape[-1], cells.reshape(-1, cells.shape[-1])
        order = _order_by_row(vectors)
        first = self._adjacent(_common(vectors[order] >> 2))
        second, result = self._add_constant(constants), self._add_value(len(first) * size)
        self._emit(Operation.NORMALISE, (result[::size], size), (first, size), (second[0], len(second)))
        return _scatter(result.reshape(-1, size), order).reshape(cells.shape)

    def _map(self, operation: Operation, *operands: Columns) -> Columns:
        """One instruction for each run in which every operand either stands still or moves on by one."""
        operands = tuple(map(self._gather_if_scattered, operands))
        steps, breaks = zip(*map(_find_breaks, operands), strict=True)
        firsts = np.flatnonzero(np.append(True, np.logical_or.reduce(breaks)))
        counts = np.diff(firsts, append=len(operands[0]))
        result = self._add_value(len(operands[0]))
        runs = [(one[firsts], counts if step else 1) for one, step in zip(operands, steps, strict=True)]
        self._emit(operation, (result[firsts], counts), runs[0], runs[1] if runs[1:] else (0, 1))
        return result

    def _gather_if_scattered(self, columns: Columns) -> Columns:
        if _find_breaks(columns)[1].sum() <= max(len(columns) // _SHORT_RUN, _SHORT_RUN):
            return columns
        values, which = np.unique(columns >> 32, return_inverse=True)
        widths = np.array([self.widths[one] for one in values])
        starts, table = widths.cumsum() - widths, values[0] << 32
        if len(values) > 1:
            table = self._add_value(widths.sum())[0]
            self._emit(Operation.COPY, (table + starts, widths), (values << 32, widths), (0, 1))
        places = self._add_constant(starts[which] + (columns & 0xFFFFFFFF))
        result = self._add_value(count := len(columns))
        self._emit(Operation.TAKE, (result[:1], count), (table, widths.sum()), (places[0], count))
        return result

    def _adjacent(self, vectors: Columns) -> Columns:
        """[vectors, size] -> where each begins, once its numbers lie side by side."""
        if (np.diff(vectors) != 1).any():
            vectors = self._map(Operation.COPY, vectors.ravel()).reshape(vectors.shape)
        return vectors[:, 0]

    def _emit(self, operation: Operation, *operands: tuple[Any, Any]) -> None:
        table = np.empty((len(operands[0][0]), 3, 2), np.int64)
        for at, (columns, counts) in enumerate(operands):
            table[:, at, 0], table[:, at, 1] = columns, counts
        sources = sorted(set((table[:, 1:, 0] >> 32).ravel().tolist()) - self.constants.keys())
        self.nodes.append(GraphNode(int(table[0, 0, 0] >> 32), sources, Instructions(operation, table)))

    def _columns(self, by_row: NDArray[Any]) -> Columns:
        if by_row.dtype == np.int64:
            return _common(by_row >> 2)
        numbers = _common(by_row)
        if (numbers == numbers[0]).all():
            return self._add_constant(numbers[:1]).repeat(len(numbers))
        return self._add_constant(numbers)

    def _add_constant(self, numbers: NDArray[Any]) -> Columns:
        self.constants[len(self.widths)] = numbers.astype(np.float32)
        return self._add_value(len(numbers))

    def _add_value(self, width: int) -> Columns:
        self.widths.append(int(width))
        return self._columns_of(len(self.widths) - 1)

    def _columns_of(self, value: int) -> Columns:
        return np.arange(value << 32, (value << 32) + self.widths[value])


def _cells(columns: Columns) -> Cells:
    """[...] -> [rows, ...]"""
    return np.stack([columns << 2 | row for row in range(TRACED_ROWS)])


def _scatter(columns: Columns, order: NDArray[np.intp]) -> Cells:
    cells = np.empty((order.size, *columns.shape[1:]), np.int64)
    cells[order] = _cells(columns)
    return cells


def _order_by_row(groups: Cells) -> NDArray[np.intp]:
    """[groups, the cells that meet in one] -> [rows, the groups of a row]"""
    rows = np.asfortranarray(groups & 3)
    own = rows.min(axis=1)
    if ((rows != own[:, None]) & (rows != ZERO)).any():
        raise LoweringError("mixes tokens in its own code")
    order = [np.flatnonzero(own == row) for row in range(TRACED_ROWS)]
    if any(len(one) * TRACED_ROWS != len(groups) for one in order):
        raise LoweringError("treats some tokens unlike the others")
    return np.stack(order)


def _common(by_row: NDArray[Any]) -> NDArray[Any]:
    if (by_row != by_row[0]).any():
        raise LoweringError("treats some tokens unlike the others")
    common: NDArray[Any] = by_row[0]
    return common


def _find_breaks(columns: Columns) -> tuple[int, NDArray[np.bool_]]:
    """The commoner step of 0 and 1, and where another is taken."""
    steps = np.diff(columns)
    step = int(np.count_nonzero(steps == 1) >= np.count_nonzero(steps == 0))
    return step, steps != step
