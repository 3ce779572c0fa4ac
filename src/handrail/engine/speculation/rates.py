"""How often one sequence's guesses of each kind have come true. Drafting backs off as they fall."""

from collections.abc import Iterable

_WEIGHT_OF_LATEST = 0.1


class HitRates:
    def __init__(self, priors: Iterable[float]) -> None:
        self._rates = list(priors)

    def __getitem__(self, kind: int) -> float:
        """The last kind stands for all that follow it."""
        return self._rates[min(kind, len(self._rates) - 1)]

    def observe(self, kind: int, *, is_hit: bool) -> None:
        self._rates[min(kind, len(self._rates) - 1)] += _WEIGHT_OF_LATEST * (is_hit - self[kind])
