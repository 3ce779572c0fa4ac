"""What a step was spent on, as each sequence saw it."""

from collections.abc import Iterable
from time import monotonic_ns

from handrail.core.phases import Phase
from handrail.engine.sequence import Sequence


class StepPhases:
    """Made before a step and asked after it, since only the step decides which sequences it admits."""

    def __init__(self, unread: Iterable[Sequence]) -> None:
        """`unread`: those that have had no token yet."""
        self.began_ns = monotonic_ns()
        self._unread = {one: Phase.MEDIA if one.awaited else Phase.PREFILL for one in unread}

    def of(self, sequence: Sequence) -> Phase:
        """To compute again what a preemption took is part of decoding."""
        return self._unread.get(sequence, Phase.DECODE) if sequence.blocks else Phase.QUEUE
