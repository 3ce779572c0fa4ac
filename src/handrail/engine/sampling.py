"""From one row of logits to one token, by transformers' rules and in their order.

The arithmetic is NumPy's: a row is too small to be worth waking torch's threads for.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_Floats = NDArray[np.floating]
_Indices = NDArray[np.intp]

# Weights, as shares of the largest, above which top-p looks for its tokens before it sorts them all.
_NUCLEUS_FLOORS = (1e-3, 1e-5, 0.0)


@dataclass(frozen=True, slots=True)
class Sampler:
    """Greedy, unless given a temperature. Its generator is its own, so a seed holds in any batch."""

    temperature: float = 0.0
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    generator: torch.Generator | None = None

    def choose(self, logits: Tensor, history: Sequence[int], generated: Sequence[int] = ()) -> int:
        """`generated` is the end of `history`. Logits that are not numbers still give a token."""
        scores = self._adjust(logits.numpy(), history, generated)
        if self.temperature == 0:
            return int(scores.argmax())
        tokens, weights = self._candidates(scores)
        if not len(tokens):
            return int(scores.argmax())
        # One number a token, however many candidates there are, so that steps do not disturb each other.
        point = torch.rand((), dtype=torch.float64, generator=self.generator).item()
        bounds = weights.cumsum(out=weights)
        return int(tokens[bounds[:-1].searchsorted(point * bounds[-1], side="right")])

    def _adjust(self, scores: _Floats, history: Sequence[int], generated: Sequence[int]) -> _Floats:
        counts_tokens = self.presence_penalty or self.frequency_penalty
        if not (self.logit_bias or counts_tokens or self.repetition_penalty != 1):
            return scores
        scores = scores.astype(np.float64)
        if self.logit_bias:
            scores[list(self.logit_bias)] += list(self.logit_bias.values())
        if (penalty := self.repetition_penalty) != 1:
            seen = np.array(history, np.intp)
            seen = seen[seen < len(scores)]  # an image's placeholder may have no logit
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        if counts_tokens:
            seen, counts = np.unique(np.array(generated, np.intp), return_counts=True)
            scores[seen] -= self.presence_penalty + self.frequency_penalty * counts
        return scores

    def _candidates(self, scores: _Floats) -> tuple[_Indices, _Floats]:
        """The tokens that may be drawn, in the order of their ids, and their weights."""
        best = scores.max()
        if 0 < self.top_k < len(scores):
            tokens = np.flatnonzero(scores >= np.partition(scores, -self.top_k)[-self.top_k])
            scores = scores[tokens]
        else:
            tokens = np.arange(len(scores))
        # In this order, and in double precision, the smallest temperature leaves the best a weight of 1.
        with np.errstate(all="ignore"):
            weights = np.subtract(scores, best, dtype=np.float64)
            np.exp(np.divide(weights, self.temperature, out=weights), out=weights)
        rules = ((_nucleus, self.top_p, 1), (_likely, self.min_p, 0), (_typical, self.typical_p, 1))
        for keep, share, neutral in rules:
            if share != neutral:
                kept = keep(weights, share)
                tokens, weights = tokens[kept], weights[kept]
        return tokens, weights


def _nucleus(weights: _Floats, share: float) -> _Indices:
    """The fewest tokens that hold `share` of the weight."""
    wanted = share * weights.sum()
    for floor in _NUCLEUS_FLOORS:
        heavy = np.flatnonzero(weights > floor)
        if weights[heavy].sum() >= wanted:
            break
    heavy = heavy[np.argsort(-weights[heavy])]
    return np.sort(heavy[: weights[heavy].cumsum().searchsorted(wanted) + 1])


def _likely(weights: _Floats, share: float) -> _Indices:
    """The tokens with at least `share` of the largest weight, which is 1."""
    return np.flatnonzero(weights >= share)


def _typical(weights: _Floats, share: float) -> _Indices:
    """The tokens whose surprise is nearest to the entropy, until they hold `share` of the weight."""
    possible = np.flatnonzero(weights > 0)
    if not len(possible):
        return possible
    weights = weights[possible]
    total, logs = weights.sum(), np.log(weights)
    distances = np.abs(logs - (weights * logs).sum() / total)
    order = np.argsort(distances)
    last = weights[order].cumsum()[:-1].searchsorted(share * total)
    return possible[np.flatnonzero(distances <= distances[order[last]])]
