"""A small model that guesses for a large one.

Its KV cache has the same blocks as the large model's, and it computes the same spans. So the prefix cache and
preemption hold for both, with one scheduler.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from handrail.core.specs import Weights
from handrail.engine.blocks import Span
from handrail.engine.models import Network
from handrail.engine.models.decoder import PackedBatch, positions_in
from handrail.engine.ops.interface import Role
from handrail.engine.scheduler import SchedulerCapacity
from handrail.engine.sequence import Sequence
from handrail.engine.speculation.rates import HitRates

# By the model's own confidence, in fifths, the chance that its guess is right.
_PRIORS = (0.25, 0.45, 0.6, 0.75, 0.9)


@dataclass(slots=True)
class _DraftHistory:
    rates: HitRates = field(default_factory=lambda: HitRates(_PRIORS))
    computed: int = 0
    guesses: list[tuple[int, int]] = field(default_factory=list)  # from `computed` on: token, confidence

    def learn(self, tokens: list[int]) -> None:
        for (guess, confidence), token in zip(self.guesses, tokens[self.computed :], strict=False):
            self.rates.observe(confidence, is_hit=guess == token)
            if guess != token:
                break
        self.guesses = []


class DraftModel:
    def __init__(self, network: Network, capacity: SchedulerCapacity, cost: float) -> None:
        """`cost`: of a step of this model, over one of the large model."""
        self._decoder = network.decoder
        self._forward = network.decoder.start(capacity.block_count, capacity.step_tokens)
        self._cost = cost
        self._histories: WeakKeyDictionary[Sequence, _DraftHistory] = WeakKeyDictionary()

    def propose(
        self, spans: dict[Sequence, Span], limits: dict[Sequence, int], least_chance: float
    ) -> dict[Sequence, list[int]]:
        """Reads all the spans, and guesses for the sequences that have a limit."""
        pieces = {sequence: self._catch_up(sequence, span) for sequence, span in spans.items()}
        chances = {sequence: 1.0 for sequence in spans if limits.get(sequence)}
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in chances}
        while pieces:
            logits, pieces = self._compute(pieces, chances), {}
            for sequence, row in zip(list(chances), logits, strict=True):
                history, own = self._histories[sequence], drafts[sequence]
                token, confidence = _best(row)
                history.guesses.append((token, confidence))
                chance = chances.pop(sequence) * history.rates[confidence]
                if chance < least_chance:
                    continue
                own.append(token)
                # Another guess costs a step of this model too.
                if len(own) < limits[sequence] and chance * _PRIORS[-2] > least_chance + self._cost:
                    chances[sequence] = chance
                    pieces[sequence] = (len(sequence.tokens) + len(own) - 1, [token])
        return drafts

    def _catch_up(self, sequence: Sequence, span: Span) -> tuple[int, list[int]]:
        """The span's start and tokens, with the drafts before it that were accepted since the last step."""
        history = self._histories.setdefault(sequence, _DraftHistory())
        history.learn(sequence.tokens)
        start = min(max(history.computed, sequence.skipped), span.start)
        history.computed = span.end
        return start, sequence.tokens[start : span.end]

    def _compute(
        self, pieces: dict[Sequence, tuple[int, list[int]]], wanted: dict[Sequence, float]
    ) -> list[Tensor]:
        last_known = self._decoder.vocabulary_size - 1
        spans = [Span(start, len(tokens), one.blocks) for one, (start, tokens) in pieces.items()]
        ends = zip(pieces, accumulate(span.length for span in spans), strict=True)
        rows = [end - 1 for sequence, end in ends if sequence in wanted]
        known = [min(token, last_known) for _, tokens in pieces.values() for token in tokens]
        # Its table of positions may end before the large model's. Beyond that its guesses are only worse.
        positions = [min(position, self._decoder.context_tokens - 1) for position in positions_in(spans)]
        return [row.cpu() for row in self._forward(PackedBatch(spans, known, positions, rows))]


def step_bytes(network: Network) -> float:
    """About so many are read for one token."""
    width = {Weights.INT8: 1, Weights.INT4: 0.56, Weights.NF4: 0.56}.get(network.ops.weights, 2)
    widths = {Role.DECODER: width, Role.OUTPUT: max(width, 1), Role.VISION: 0, Role.ROUTER: 2}
    widths[Role.SENSITIVE] = 1 if network.ops.weights is Weights.NF4 else width
    layers = network.inventory.projections.items()
    plain = sum(one.inputs * len(one.outputs[name]) * widths[one.role] for name, one in layers)
    return plain + width * sum(network.inventory.routed.values())


def _best(logits: Tensor) -> tuple[int, int]:
    """The likeliest token, and its probability in fifths."""
    scores = logits.numpy()
    token = int(scores.argmax())
    total = np.exp(scores - scores[token]).sum()
    return token, int(len(_PRIORS) / total) if total >= 1 else 0  # a NaN fails the test
