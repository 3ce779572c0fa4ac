"""Which packets of a video must be decoded to get certain frames. Integers only.

A position counts packets in the order of the file. An index counts frames in the order they are shown.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Timestamp:
    pts: int  # when the packet's frame is shown, in the stream's ticks
    is_key: bool
    is_shown: bool  # False: trimmed away by an edit list, though later frames may refer to it


@dataclass(frozen=True, slots=True)
class PacketRun:
    """Packets that decode without any others."""

    positions: range
    indices: tuple[int, ...]  # the wanted frames among them


class Timeline:
    def __init__(self, stamps: Sequence[Timestamp]) -> None:
        self._stamps = stamps
        shown = (position for position, stamp in enumerate(stamps) if stamp.is_shown)
        self._positions = sorted(shown, key=lambda position: stamps[position].pts)
        self._keys = [position for position, stamp in enumerate(stamps) if stamp.is_key]

    def __len__(self) -> int:
        return len(self._positions)

    def position(self, index: int) -> int:
        return self._positions[index]

    def pts(self, index: int) -> int:
        return self._stamps[self._positions[index]].pts

    def has_ties(self) -> bool:
        return any(self.pts(index - 1) == self.pts(index) for index in range(1, len(self)))

    def plan(self, indices: Sequence[int]) -> list[PacketRun]:
        """The shortest runs that hold these frames. The indices ascend."""
        runs: list[PacketRun] = []
        for index in indices:
            start, stop = self._find_start(index), self.position(index) + 1
            earlier: tuple[int, ...] = ()
            if runs and start < runs[-1].positions.stop:
                last = runs.pop()
                start, stop = min(start, last.positions.start), max(stop, last.positions.stop)
                earlier = last.indices
            runs.append(PacketRun(range(start, stop), (*earlier, index)))
        return runs

    def _find_start(self, index: int) -> int:
        key = bisect_right(self._keys, self.position(index)) - 1
        # A frame stored after a key frame but shown before it refers to the group before (an open GOP).
        while key >= 0 and self._stamps[self._keys[key]].pts > self.pts(index):
            key -= 1
        return self._keys[key] if key >= 0 else 0
