"""The part of transformers' greedy search and sampling that follows the logits, for one call."""

from typing import Any

import torch
import transformers
from torch import Tensor

from handrail.patches.accelerate.dry_run import PreparedCall

_OWN_CRITERIA = (
    transformers.EosTokenCriteria,
    transformers.MaxLengthCriteria,
    transformers.MaxTimeCriteria,
    transformers.StopStringCriteria,
)


class Decoding:
    """`choose` and `judge` alternate until `is_finished`. Only `judge` can reach the user's code."""

    def __init__(
        self, prepared: PreparedCall, streamer: Any, generator: torch.Generator | None, *, is_exact: bool
    ) -> None:
        self.tokens = prepared.tokens
        self.is_finished = False
        self.calls_back = streamer is not None or any(
            type(one) not in _OWN_CRITERIA for one in prepared.criteria
        )
        self._script = prepared
        self._streamer = streamer
        self._generator = generator
        self._is_exact = is_exact
        self._is_open = torch.ones(len(self.tokens), dtype=torch.bool, device=self.tokens.device)
        # Without an end token there is no padding, and a row that was stopped runs on beside the others.
        self._pads = any(hasattr(one, "eos_token_id") for one in prepared.criteria)
        self.padded_rows: set[int] = set()  # their logits no longer matter

    @torch.inference_mode()
    def choose(self, logits: Tensor) -> list[int]:
        """logits: [rows, vocabulary]."""
        scores = self._process(logits.to(self.tokens.device))
        chosen = self._draw(scores) if self._script.config.do_sample else scores.argmax(-1)
        if self.padded_rows:
            chosen = torch.where(self._is_open, chosen, self._script.config._pad_token_tensor)
        self.tokens = torch.cat([self.tokens, chosen[:, None]], dim=1)
        return chosen.tolist()

    @torch.no_grad()
    def judge(self) -> None:
        if self.calls_back:
            self.tokens = self.tokens.clone()  # no longer an inference tensor, unless the caller's are
        self._is_open = self._is_open & ~self._script.criteria(self.tokens, None)
        if self._streamer is not None:
            self._streamer.put(self.tokens[:, -1].cpu().clone())
        closed = {row for row, is_open in enumerate(self._is_open.tolist()) if not is_open}
        self.is_finished = len(closed) == len(self.tokens)
        if self._pads:
            self.padded_rows = closed

    def _process(self, scores: Tensor) -> Tensor:
        is_sparse = False
        for processor in self._script.processors:
            if is_sparse and type(processor) is transformers.TopPLogitsWarper:
                # It sorts all that it is given, and a whole vocabulary takes milliseconds.
                left = _candidates(scores)
                scores[:, left] = processor(self.tokens, scores[:, left])
            else:
                scores = processor(self.tokens, scores)
            is_sparse = type(processor) is transformers.TopKLogitsWarper
        return scores

    def _draw(self, scores: Tensor) -> Tensor:
        """transformers spends a random number on every score. Only exact weights are worth doing the same."""
        if self._is_exact:
            return torch.multinomial(scores.softmax(-1), 1, generator=self._generator)[:, 0]
        left = _candidates(scores)
        return left[torch.multinomial(scores[:, left].softmax(-1), 1, generator=self._generator)[:, 0]]


def _candidates(scores: Tensor) -> Tensor:
    """The tokens that some row may still choose."""
    return (scores.amax(0) != -torch.inf).nonzero()[:, 0]
