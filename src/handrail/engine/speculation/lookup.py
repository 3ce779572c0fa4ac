"""Prompt lookup: guesses that a sequence goes on as it did after the last place where it read the same."""

import sys

from handrail.engine.speculation.rates import HitRates

_SHORTEST_MATCH = 2
# By the length of the match, the chance that it goes on for one more token.
_PRIORS = (0, 0, 0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.85)


class PromptLookup:
    """For one sequence. It learns from every guess that it could have made, computed or not."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, as a string is searched in C
        self._length = 0  # of the match: the text's end equals what comes before `_source`
        self._source = 0
        self._rates = HitRates(_PRIORS)

    def propose(self, tokens: list[int], limit: int, least_chance: float) -> list[int]:
        self._follow(tokens[len(self._text) :])
        if self._length < len(_PRIORS):
            self._search()
        count, chance = 0, self._rates[self._length]
        while count < limit and chance >= least_chance:
            count += 1
            chance *= self._rates[self._length + count]
        return tokens[self._source : self._source + count]

    def _follow(self, tokens: list[int]) -> None:
        first = len(self._text)
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens])
        for place in range(first, len(self._text)):
            if not self._length:
                return
            is_hit = self._text[place] == self._text[self._source]
            self._rates.observe(self._length, is_hit=is_hit)
            self._source, self._length = self._source + 1, self._length + 1 if is_hit else 0

    def _search(self) -> None:
        """For a longer match. Each try starts where the last one ended, so the text is read once."""
        end = len(self._text) - 1
        for length in range(max(self._length + 1, _SHORTEST_MATCH), len(_PRIORS)):
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                return
            end = self._source = start + length
            self._length = length
