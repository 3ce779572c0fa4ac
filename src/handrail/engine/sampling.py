"""From one row of logits to one token, by transformers' rules and in their order.

The arithmetic is NumPy's: a row is too small to be worth waking torch's threads for.
`batch_sampling` applies the same rules to a whole batch on a GPU.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from handrail.engine.ops.devices import upload

TokenMask = NDArray[np.uint8]  # a bit for each token, the lowest first; tokens past its end are forbidden
_Floats = NDArray[np.floating]
_Indices = NDArray[np.intp]

# Weights, as shares of the largest, above which top-p looks for its tokens before it sorts them all.
_NUCLEUS_FLOORS = (1e-3, 1e-5, 0.0)
_IMPOSSIBLE = -9999.0  # JSON has no infinity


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

    @property
    def counts_tokens(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)

    @property
    def changes_scores(self) -> bool:
        return bool(self.logit_bias) or self.counts_tokens or self.repetition_penalty != 1

    def next_point(self) -> float:
        """One number a token, however many candidates there are, so that steps do not disturb each other."""
        return torch.rand((), dtype=torch.float64, generator=self.generator).item()

    def describe_draw(self, history: Sequence[int]) -> "Draw":
        return Draw(self, history)

    def accept(self, drawn: "Drawn") -> int:
        return drawn.token

    def choose(self, logits: Tensor, history: Sequence[int], generated: Sequence[int] = ()) -> int:
        """`generated` is the end of `history`. Logits that are not numbers still give a token."""
        scores = self._adjust(logits.cpu().numpy(), history, generated)
        best = int(scores.argmax())
        if self.temperature == 0:
            return best
        point = self.next_point()
        if not np.isfinite(scores[best]):
            return best
        tokens, weights = self._candidates(scores)
        if not len(tokens):
            return best
        bounds = weights.cumsum(out=weights)
        return int(tokens[bounds[:-1].searchsorted(point * bounds[-1], side="right")])

    def _adjust(self, scores: _Floats, history: Sequence[int], generated: Sequence[int]) -> _Floats:
        if not self.changes_scores:
            return scores
        scores = scores.astype(np.float64)
        if self.logit_bias:
            scores[list(self.logit_bias)] += list(self.logit_bias.values())
        if (penalty := self.repetition_penalty) != 1:
            seen = np.array(history, np.intp)
            seen = seen[seen < len(scores)]  # an image's placeholder may have no logit
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        if self.counts_tokens:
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


@dataclass(frozen=True, slots=True)
class Draw:
    """All that decides a sequence's next token, but for the logits."""

    sampler: Sampler
    history: Sequence[int]  # an `array("i")` is read far faster than a list
    generated: Sequence[int] = ()  # the end of `history`
    allowed: TokenMask | None = None
    alternatives: int | None = None  # None: no log-probabilities


@dataclass(frozen=True, slots=True)
class Score:
    """Log-probabilities: the model's own, before any option of the request has changed its logits."""

    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, slots=True)
class Drawn:
    token: int
    score: Score = field(default_factory=Score)
    is_dead_end: bool = False  # the model can write no allowed token, so `token` means nothing


@runtime_checkable
class DrawingChooser(Protocol):
    """A chooser that lets the engine draw its token, on the device and with those of the whole batch."""

    def describe_draw(self, history: Sequence[int]) -> Draw:
        """`history` only grows from one call to the next."""

    def accept(self, drawn: Drawn) -> int:
        """Never raises, as that would fail the whole batch."""


def draw_token(logits: Tensor, draw: Draw) -> Drawn:
    """logits: float32 [vocabulary], on any device."""
    scores = logits = logits.cpu()
    if draw.allowed is not None:
        allowed = np.unpackbits(draw.allowed, count=len(logits), bitorder="little").view(np.bool_)
        left = np.full(len(logits), -np.inf, np.float32)
        np.copyto(left, logits.numpy(), where=allowed)
        if not left.max() > -np.inf:
            return Drawn(0, is_dead_end=True)
        scores = torch.from_numpy(left)
    token = draw.sampler.choose(scores, draw.history, draw.generated)
    if draw.alternatives is None:
        return Drawn(token)
    return Drawn(token, score_tokens(logits[None], [token], draw.alternatives)[0])


def score_tokens(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[Score]:
    """logits: [tokens, vocabulary], on any device."""
    ids = upload(np.array(tokens, np.int64), logits.device)
    columns = (column.tolist() for column in compute_logprobs(logits, ids, alternatives))
    return [Score(own, tuple(zip(*others, strict=True))) for own, *others in zip(*columns, strict=True)]


def compute_logprobs(logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the tokens, [rows]; then the likeliest tokens and theirs, both [rows, alternatives]."""
    logprobs = logits.float().log_softmax(-1).nan_to_num_(_IMPOSSIBLE, neginf=_IMPOSSIBLE)
    width = logprobs.shape[1]
    own = logprobs.gather(1, tokens[:, None].clamp(max=width - 1))[:, 0]
    best = logprobs.topk(min(alternatives, width))
    # An image's placeholder may have no logit.
    return own.masked_fill(tokens >= width, _IMPOSSIBLE), best.indices, best.values


def _nucleus(weights: _Floats, share: float) -> _Indices:
    """The fewest tokens that hold `share` of the weight. Among equals, the lowest ids come first."""
    wanted = share * weights.sum()
    for floor in _NUCLEUS_FLOORS:
        heavy = np.flatnonzero(weights > floor)
        if weights[heavy].sum() >= wanted:
            break
    weights = weights[heavy]
    ranked = np.sort(weights)[::-1]
    count = ranked.cumsum()[:-1].searchsorted(wanted) + 1
    kept = weights > ranked[count - 1]
    kept[np.flatnonzero(weights == ranked[count - 1])[: count - kept.sum()]] = True
    return heavy[np.flatnonzero(kept)]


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
