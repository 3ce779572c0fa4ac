"""CUDA graphs of a decoder's step. Launched from Python, a step of few rows takes longer than it computes.

All are captured at load. Later, user code on another thread could spoil a capture, and be failed by it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from handrail.engine.ops.cuda.adapters import FIELDS, JoinedUpdate, TabledUpdates, max_rank, tabulate
from handrail.engine.ops.cuda.capture import Capture, RefusingTheHost, Replay
from handrail.engine.ops.cuda.kv_cache import StepAttention
from handrail.engine.ops.cuda.tiles import DeviceTiles
from handrail.engine.ops.devices import upload
from handrail.engine.ops.interface import CAPTURED_ROWS, Attention, Linear, RowFunction, Updates

_ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, CAPTURED_ROWS)
_MAX_RANK = 768  # of a joint layer: queries, keys and values at 256 each
_TABLE_NUMBERS = 2**20


class StepGraphs:
    """A `RowFunction` with a graph for each padded number of rows, with adapters and without.

    They read and write fixed buffers. Rows that only pad a step hold anything, and reach no other row.
    """

    def __init__(
        self,
        run: RowFunction,
        inputs: Sequence[Tensor],
        attentions: Sequence[Attention],
        linears: Sequence[Linear],
    ) -> None:
        self._run, self._linears = run, linears
        self._inputs = [one.new_zeros(CAPTURED_ROWS, *one.shape[1:]) for one in inputs]
        self._attentions = [_FixedAttention(cast(StepAttention, one)) for one in attentions]
        self._table = inputs[0].new_zeros(1 + CAPTURED_ROWS, len(linears), FIELDS, dtype=torch.int64)
        self._replays: dict[tuple[int, bool], Replay] = {}

    def capture(self, capture: Capture) -> None:
        tables = zip(self._linears, self._table.unbind(1), strict=True)
        tabled = {linear: TabledUpdates((), table, _MAX_RANK) for linear, table in tables}
        with RefusingTheHost():  # type: ignore[no-untyped-call]
            result = self._compute(2, tabled)
        self._result = result.new_empty(CAPTURED_ROWS, *result.shape[1:])

        def compute(count: int, updates: Updates) -> None:
            self._result[:count].copy_(self._compute(count, updates))

        self._replays = {  # the smaller ones reuse the memory of the largest
            (count, bool(updates)): capture(partial(compute, count, updates))
            for count in reversed(_ROW_COUNTS)
            for updates in (tabled, {})
        }

    def __call__(self, inputs: Sequence[Tensor], attentions: Sequence[Attention], updates: Updates) -> Tensor:
        count, steps = len(inputs[0]), cast(Sequence[StepAttention], attentions)
        if not self._replays or count > CAPTURED_ROWS or not all(map(_fits, steps)):
            return self._run(inputs, attentions, updates)
        if updates:
            table = tabulate([updates.get(linear, ()) for linear in self._linears])
            if max_rank(table) > _MAX_RANK or _has_norms(updates):
                return self._run(inputs, attentions, updates)
            self._table[: len(table)].copy_(upload(table, self._table.device))
        padded = _ROW_COUNTS[bisect_left(_ROW_COUNTS, count)]
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed[:count].copy_(given)
        for attention, step in zip(self._attentions, steps, strict=True):
            attention.write(step)
        self._replays[padded, bool(updates)]()
        return self._result[:count].clone()

    def _compute(self, count: int, updates: Updates) -> Tensor:
        inputs = [one[:count] for one in self._inputs]
        return self._run(inputs, [one.over(count) for one in self._attentions], updates)


class _FixedAttention:
    """As it is made, its tiles are empty and its rows have no slots, so that a run changes no block."""

    def __init__(self, example: StepAttention) -> None:
        self._cache = example.cache
        self._numbers = torch.zeros(
            5 * CAPTURED_ROWS + _TABLE_NUMBERS, dtype=torch.int32, device=self._cache.device
        )
        self._numbers[:CAPTURED_ROWS].fill_(-1)
        rotary = example.rotary
        self._rotary = None if rotary is None else rotary.new_zeros(CAPTURED_ROWS, rotary.shape[1])

    def over(self, count: int) -> Attention:
        tiles = DeviceTiles.within(self._numbers, CAPTURED_ROWS, CAPTURED_ROWS, 0)
        return partial(self._cache.attend, tiles._replace(narrow=tiles.narrow[:count]), self._rotary)

    def write(self, step: StepAttention) -> None:
        numbers = step.tiles.pack(CAPTURED_ROWS, CAPTURED_ROWS)
        self._numbers[: len(numbers)].copy_(upload(numbers, self._numbers.device))
        if self._rotary is not None and step.rotary is not None:
            self._rotary[: len(step.rotary)].copy_(step.rotary)


def _fits(step: StepAttention) -> bool:
    return not (step.tiles.wide or step.adapted) and len(step.tiles.tables) <= _TABLE_NUMBERS


def _has_norms(updates: Updates) -> bool:
    return any(cast(JoinedUpdate, one.low_rank).norm for own in updates.values() for one in own)
