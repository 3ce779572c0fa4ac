"""CUDA graphs of a decoder's layers. Launched from Python, a step of few rows takes longer than it computes.

All are captured at load. Later, user code on another thread could spoil a capture, and be failed by it.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from handrail.engine.ops.cuda.adapters import FIELDS, JoinedUpdate, Segments, max_rank
from handrail.engine.ops.cuda.kv_cache import StepAttention
from handrail.engine.ops.cuda.linear import TritonLinear, run_in_place
from handrail.engine.ops.cuda.tiles import DeviceTiles, StepTiles
from handrail.engine.ops.devices import upload
from handrail.engine.ops.interface import CAPTURED_ROWS, Updates

_ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, CAPTURED_ROWS)
_MAX_RANK = 768  # of a joint layer: queries, keys and values at 256 each
_TABLE_NUMBERS = 2**20

Replay = Callable[[], None]
Capture = Callable[[Callable[[], None]], Replay]
_Attend = Callable[[DeviceTiles, Tensor, int, Tensor], Tensor]


class GraphCapture:
    """Its graphs share their memory, so they never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], None]) -> Replay:
        # Compiles and loads the kernels. Not on the capture's stream: cuBLAS then makes that stream's
        # workspace in the graphs' own memory, where torch.compile cannot free it.
        run()
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another graph would end the capture
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        return graph.replay


class LayerGraphs:
    """One for each padded number of rows, with adapters and without. They read and write fixed buffers."""

    def __init__(
        self, linears: list[TritonLinear], attend: _Attend, head_size: int, capture: Capture
    ) -> None:
        first = linears[0]
        zeros = partial(torch.zeros, device=first.device)
        self._linears = linears
        self._hidden = zeros(CAPTURED_ROWS, first.inputs, dtype=first.dtype)
        self._rotary = zeros(CAPTURED_ROWS, head_size, dtype=torch.float32)
        self._numbers = zeros(5 * CAPTURED_ROWS + _TABLE_NUMBERS, dtype=torch.int32)
        self._table = zeros(1 + CAPTURED_ROWS, len(linears), FIELDS, dtype=torch.int64)
        self._replays: dict[tuple[int, bool], Replay] = {}
        adapted = [Segments(table, _MAX_RANK) for table in self._table.unbind(1)]
        for count in reversed(_ROW_COUNTS):  # the smaller ones reuse the memory of the largest
            self._write_tiles(StepTiles([], [], [], []), count)
            own = partial(attend, DeviceTiles.within(self._numbers, count, count, 0), self._rotary)
            run = partial(run_in_place, linears, self._hidden[:count], own, {})
            self._replays[count, True] = capture(partial(run, adapted))
            self._replays[count, False] = capture(partial(run, [None] * len(linears)))

    def replay(
        self,
        linears: Sequence[TritonLinear],
        hidden: Tensor,
        attend: StepAttention,
        updates: Updates,
        table: NDArray[np.int64] | None,
    ) -> Tensor | None:
        """None if no graph computes this step."""
        count, tiles = len(hidden), attend.tiles
        if (
            count > CAPTURED_ROWS
            or tiles.wide
            or len(tiles.tables) > _TABLE_NUMBERS
            or linears != self._linears
        ):
            return None
        if attend.adapted or (table is not None and (max_rank(table) > _MAX_RANK or _has_norms(updates))):
            return None
        assert attend.rotary is not None
        padded = _ROW_COUNTS[bisect_left(_ROW_COUNTS, count)]
        self._write_tiles(tiles, padded)
        if table is not None:
            self._table[: len(table)] = upload(table, hidden.device)
        self._hidden[:count], self._rotary[:count] = hidden, attend.rotary
        self._replays[padded, table is not None]()
        return self._hidden[:count].clone()

    def _write_tiles(self, tiles: StepTiles, padded: int) -> None:
        numbers = tiles.pack(padded, padded)
        self._numbers[: len(numbers)] = upload(numbers, self._numbers.device)


def _has_norms(updates: Updates) -> bool:
    return any(cast(JoinedUpdate, one.low_rank).norm for own in updates.values() for one in own)
