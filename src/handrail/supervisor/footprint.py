"""The memory that a model is counted at: an estimate at first, and then what it has been seen to hold."""

import time

from handrail.targets.memory_estimates import MemoryEstimate

_GROWTH = 1.02


class Footprint:
    """A model counts at its peak, as a cache or a large request that raised it once will do so again.

    A peak is remembered for one more turn in memory, so that a single outlier does not count for ever.
    """

    def __init__(self) -> None:
        self.estimate: MemoryEstimate | None = None
        self.counted_bytes = 0  # while it is unloaded, the room that it needs
        self.measured_bytes = 0
        self.loaded_bytes = 0  # at the end of its last load
        self.grown_s = 0.0  # when its peak last rose by more than noise
        self._grown_bytes = 0
        self._peak_bytes = 0  # since its load began or ended
        self._load_peak_bytes = 0
        self._former_peak_bytes = 0

    @property
    def least_bytes(self) -> int:
        """Weights that are mapped from a file are not measured until they are read."""
        return max(self.loaded_bytes, self.estimate.least_bytes if self.estimate else 0)

    def record(self, measured_bytes: int) -> None:
        self.measured_bytes = measured_bytes
        if measured_bytes > _GROWTH * self._grown_bytes:
            self.grown_s, self._grown_bytes = time.monotonic(), measured_bytes
        self._peak_bytes = max(self._peak_bytes, measured_bytes)
        self.counted_bytes = max(self.counted_bytes, measured_bytes)

    def end_load(self) -> None:
        self._load_peak_bytes = self._peak_bytes
        self._peak_bytes = self.loaded_bytes = self.measured_bytes
        self.counted_bytes = max(self.least_bytes, self._former_peak_bytes)

    def end_turn(self) -> None:
        self.counted_bytes = max(self.least_bytes, self._load_peak_bytes, self._peak_bytes)
        self._former_peak_bytes = self._peak_bytes
        self._peak_bytes = self._grown_bytes = self.measured_bytes = 0
