"""Tells the front how a worker's engines are used. It imports no torch, as a handler may never need one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from handrail.core import usage
from handrail.core.upstream import Usage

if TYPE_CHECKING:
    from handrail.engine.engine import Engine, Prompt
    from handrail.engine.speculation import DraftCounts

_INTERVAL_S = 0.25  # between reports while an engine is busy


class StatsReporter:
    """Any thread may use it. Without `tell` it only counts."""

    def __init__(self, tell: Callable[[Usage], None] | None = None) -> None:
        self._tell = tell
        self._lock = threading.Lock()
        self._block_counts: WeakKeyDictionary[Engine, int] = WeakKeyDictionary()
        self._visuals = {usage.VISION_LOOKUPS: 0.0, usage.VISION_HITS: 0.0}
        self._drafts: list[DraftCounts] = []  # they outlive their engines, as a counter never falls
        self._generations: usage.GenerationCounts | None = None
        self._told: dict[str, float] = {}
        self._due_s = 0.0

    def watch(self, engine: "Engine") -> None:
        """A new engine, for as long as it lives."""
        with self._lock:
            self._block_counts[engine] = engine.free_blocks
            self._drafts.append(engine.drafts)
        self.report(is_idle=True)

    def count_visuals(self, prompt: "Prompt") -> None:
        """As it enters an engine. A visual that has no tile left to encode came from the cache."""
        with self._lock:
            self._visuals[usage.VISION_LOOKUPS] += len(prompt.visuals)
            self._visuals[usage.VISION_HITS] += sum(not visual.tiles_left for visual in prompt.visuals)

    @contextmanager
    def generations(self) -> Iterator[usage.GenerationCounts]:
        """Only for those that the front cannot see, which are the calls of `generate()` in user code."""
        with self._lock:
            self._generations = self._generations or usage.GenerationCounts()
            yield self._generations

    def report(self, *, is_idle: bool) -> None:
        """Cheap enough for every step."""
        if self._tell is None or not (is_idle or monotonic() >= self._due_s):
            return
        with self._lock:
            if (values := self._read()) != self._told:
                self._told, self._due_s = values, monotonic() + _INTERVAL_S
                self._tell(Usage(values))

    def _read(self) -> dict[str, float]:
        engines, block_count = list(self._block_counts), sum(self._block_counts.values())
        return {
            usage.KV_BLOCKS: block_count,
            usage.KV_BLOCKS_USED: block_count - sum(engine.free_blocks for engine in engines),
            usage.WAITING_SEQUENCES: sum(engine.waiting_sequences for engine in engines),
            usage.DRAFTED_TOKENS: sum(counts.drafted for counts in self._drafts),
            usage.ACCEPTED_TOKENS: sum(counts.accepted for counts in self._drafts),
            **self._visuals,
            **(self._generations.values if self._generations else {}),
        }
