"""From one row of logits to one token, by transformers' rules and in their order."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Sampler:
    """Greedy, unless given a temperature. Its generator is its own, so a seed holds in any batch."""

    temperature: float = 0.0
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    generator: torch.Generator | None = None

    def choose(self, logits: Tensor, history: Sequence[int]) -> int:
        if self.repetition_penalty != 1:
            logits = _penalise(logits, torch.tensor(history), self.repetition_penalty)
        if self.temperature == 0:
            return int(logits.numpy().argmax())
        weights, tokens = self._candidates(logits)
        # The first of exponential clocks to ring is a draw. Unlike `multinomial` this cannot raise on a
        # NaN, which would fail the whole batch.
        clocks = torch.empty_like(weights).exponential_(generator=self.generator)
        return int(tokens[(weights / clocks).argmax()])

    def _candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        if 0 < self.top_k < len(logits):
            logits, tokens = logits.topk(self.top_k)
        elif self.top_p < 1:
            logits, tokens = logits.sort(descending=True)
        else:
            tokens = torch.arange(len(logits))
        # In this order, and in double precision, the smallest temperature overflows nothing.
        weights = ((logits - logits.max()).double() / self.temperature).softmax(0)
        if self.top_p < 1:
            weights = weights[: int((weights.cumsum(0) < self.top_p).sum()) + 1]
        return weights, tokens


def _penalise(logits: Tensor, tokens: Tensor, penalty: float) -> Tensor:
    seen = logits[tokens]
    return logits.scatter(0, tokens, torch.where(seen < 0, seen * penalty, seen / penalty))
