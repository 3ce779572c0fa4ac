"""The decoder's own keys and values for one call, whose rows may each continue any row of the step before.

With n rows, row r writes its b-th block at b * n + r. A full block never changes again, so beams share it,
and a row that changes its parent copies only the block that is being filled.
"""

from collections.abc import Callable, Hashable, Sequence

from handrail.engine.blocks import BLOCK_TOKENS, Span, blocks_for
from handrail.engine.ops.native_attention import NativeKvCache

_LEAST_TOKENS = 512  # memory is taken only as it is written


class BeamCache:
    def __init__(self, make_cache: Callable[[int], NativeKvCache]) -> None:
        self._make_cache = make_cache
        self._cache: NativeKvCache
        self._room = 0  # tokens for each row
        self._rows: list[tuple[Hashable, tuple[int, ...]]] = []
        self._tables: list[list[int]] = []

    def extend(
        self, sources: Sequence[Hashable], tokens: list[list[int]]
    ) -> tuple[NativeKvCache, list[Span]]:
        """What each row has yet to compute: its last token, or all if some row has no parent or no room."""
        rows = [(source, tuple(own)) for source, own in zip(sources, tokens, strict=True)]
        count, end = len(rows), len(tokens[0])
        parents = self._find_parents(rows) if end <= self._room else None
        start = 0 if parents is None else end - 1
        full = start // BLOCK_TOKENS
        if parents is None:
            self._room = max(_LEAST_TOKENS, 2 * end)
            self._cache = self._make_cache(blocks_for(self._room) * count)
            shared: list[list[int]] = [[]] * count
        else:
            shared = [self._tables[parent][:full] for parent in parents]
            moved = {full * count + row: full * count + at for row, at in enumerate(parents) if row != at}
            if moved and start % BLOCK_TOKENS:
                self._cache.copy_blocks(list(moved.values()), list(moved))
        self._rows = rows
        self._tables = [
            [*blocks, *range(full * count + row, blocks_for(end) * count, count)]
            for row, blocks in enumerate(shared)
        ]
        return self._cache, [Span(start, end - start, table) for table in self._tables]

    def _find_parents(self, rows: list[tuple[Hashable, tuple[int, ...]]]) -> list[int] | None:
        wanted = [(source, tokens[:-1]) for source, tokens in rows]
        if wanted == self._rows:
            return list(range(len(rows)))
        places = {row: at for at, row in enumerate(self._rows)}
        if len(rows) == len(self._rows) and all(row in places for row in wanted):
            return [places[row] for row in wanted]
        return None
