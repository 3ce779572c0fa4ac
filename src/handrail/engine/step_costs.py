"""How long a step may take on a CPU, and how much fits in that, from the times of the steps so far."""

from collections.abc import Collection
from math import inf, sqrt

from handrail.engine.blocks import BLOCK_TOKENS, Span, blocks_for

# While others wait for it, a step may take so long, or so many times its fixed cost if that is more.
_SHARED_S, _SHARED_FACTOR = 0.05, 3
# A newcomer waits for the step that is under way, so any other is cut too, but only at so small a loss.
_ALONE_S, _ALONE_LOSS = 0.08, 0.04

_RATE = 0.25  # of a prediction's error, the part that is learnt
_MOST_RATIO = 2.0  # one stalled step says little about the next


class StepCosts:
    """A step costs a fixed time, and some for each span, each cached token that it reads, and each row."""

    def __init__(self, width: int, *, cuts_alone: bool) -> None:
        """Without `cuts_alone`, a lone prompt's pieces do not depend on the clock."""
        self._cuts_alone = cuts_alone
        # At about this position, a row's attention takes as long as its products.
        self._even_position = 4 * width
        # Only their ratios count, until the first step has been measured.
        self._fixed_s, self._span_s, self._row_s = 0.016, 0.001, 0.001
        self._cached_s = 0.001 / width
        self._is_measured = False

    def limit_s(self, *, is_shared: bool) -> float:
        if is_shared:
            return max(_SHARED_S, _SHARED_FACTOR * self._fixed_s)
        return _ALONE_S if self._cuts_alone else inf

    def spare_s(self, spans: Collection[Span], *, is_shared: bool) -> float:
        """For prompts, beside these spans. They get half a step however many streams there are."""
        seconds = self.limit_s(is_shared=is_shared) - self._fixed_s
        return max(seconds - sum(map(self.span_s, spans)), seconds / 2)

    def span_s(self, span: Span) -> float:
        return self._span_s + self._cached_s * span.start + self._row_s * self._weigh_rows(span)

    def least_rows(self, position: int, full_rows: int) -> int:
        """Of a step that is not shared, and reads a prompt there: with fewer it would lose too much."""
        overhead_s = self._fixed_s + self._span_s + self._cached_s * position
        row_s = self._row_s * (1 + position / self._even_position)
        return blocks_for(int(1 / (1 / full_rows + _ALONE_LOSS * row_s / overhead_s)) or 1) * BLOCK_TOKENS

    def streams_within(self, position: int, *, beside_prompts: bool) -> int:
        """How many sequences of about this length gain a token in a shared step. Prompts get half of it."""
        seconds = (self.limit_s(is_shared=True) - self._fixed_s) / (2 if beside_prompts else 1)
        return int(seconds / self.span_s(Span(position, 1, ())))

    def tokens_within(self, seconds: float, start: int, most: int) -> int:
        """Of a prompt. A piece ends with a block if it can, as only whole blocks serve an equal prompt."""
        if self.span_s(Span(start, most, ())) <= seconds:
            return most
        rows = max(seconds - self._span_s - self._cached_s * start, 0) / self._row_s
        base = self._even_position + start
        length = int(sqrt(base * base + 2 * rows * self._even_position) - base)  # `span_s`, inverted
        return length - (start + length) % BLOCK_TOKENS if length >= 2 * BLOCK_TOKENS else length

    def observe(self, spans: Collection[Span], seconds: float) -> None:
        """Each cost takes the blame for an error by its part of the prediction, so none turns negative."""
        cached, rows = 0, 0.0
        for span in spans:
            cached += span.start
            rows += self._weigh_rows(span)
        parts = (self._fixed_s, self._span_s * len(spans), self._cached_s * cached, self._row_s * rows)
        predicted_s = sum(parts)
        ratio = seconds / predicted_s
        if self._is_measured:
            gain = _RATE * (min(ratio, _MOST_RATIO) - 1) / predicted_s
            factors = [1 + gain * part for part in parts]
        else:
            factors, self._is_measured = [ratio] * len(parts), True
        self._fixed_s *= factors[0]
        self._span_s *= factors[1]
        self._cached_s *= factors[2]
        self._row_s *= factors[3]

    def _weigh_rows(self, span: Span) -> float:
        """Its rows, with their attention counted as further rows."""
        return span.length * (1 + (span.start + span.length / 2) / self._even_position)
