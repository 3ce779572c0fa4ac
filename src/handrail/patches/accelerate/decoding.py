"""The part of transformers' greedy search and sampling that follows the logits.

On a GPU all the work of a step is launched before anything is read, so it is launched while the forward
pass still runs. Calls whose last processors are equal share those, and the draw.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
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
# These read no token, keep no state, and treat each row by itself.
_ROW_WISE_PROCESSORS = (
    transformers.LogitNormalization,
    transformers.MinPLogitsWarper,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.TypicalLogitsWarper,
)
_SYNCHRONOUS_DEVICES = ("cpu",)  # where reading a tensor waits for nothing


class Decoding:
    """One call. It is given to `choose_tokens` until `is_finished`, with a `call_back` after each token."""

    def __init__(
        self, prepared: PreparedCall, streamer: Any, generator: torch.Generator | None, *, is_exact: bool
    ) -> None:
        self.tokens = prepared.tokens
        self.latest: list[int] = []  # each row's last token
        self.is_finished = False
        self.padded_rows: set[int] = set()  # their logits no longer matter
        self._has_users_criteria = any(type(one) not in _OWN_CRITERIA for one in prepared.criteria)
        self.calls_back = streamer is not None or self._has_users_criteria
        self._script = prepared
        self._streamer = streamer
        self._generator = generator
        self._is_exact = is_exact
        self._is_open = torch.ones(len(self.tokens), dtype=torch.bool, device=self.tokens.device)
        # Without an end token there is no padding, and a row that was stopped runs on beside the others.
        self._pads = any(hasattr(one, "eos_token_id") for one in prepared.criteria)
        self._is_alone = self.tokens.device.type in _SYNCHRONOUS_DEVICES
        processors = list(prepared.processors)
        own = len(processors) - len([*takewhile(_is_row_wise, reversed(processors))])
        own = len(processors) if self._is_alone else own
        self._own_processors, self._shared_processors = processors[:own], processors[own:]
        settings = tuple((type(one), *vars(one).items()) for one in self._shared_processors)
        self.group: Hashable = (
            object() if self._is_alone else (self.tokens.device, bool(prepared.config.do_sample), settings)
        )

    @torch.no_grad()
    def call_back(self) -> None:
        """Nothing else can reach the user's code."""
        if self._has_users_criteria:
            self.tokens = self.tokens.clone()  # no longer an inference tensor, unless the caller's are
            self._judge()
        if self._streamer is not None:
            self._streamer.put(torch.tensor(self.latest, device="cpu"))
        if self._has_users_criteria:
            self._close(self._is_open.tolist())

    def process(self, logits: list[Tensor]) -> Tensor:
        """[rows, vocabulary], after the processors that are not shared."""
        scores, is_sparse = torch.stack(logits).to(self.tokens.device), False
        for processor in self._own_processors:
            if is_sparse and type(processor) is transformers.TopPLogitsWarper:
                # It sorts all that it is given, and a whole vocabulary takes milliseconds.
                left = _candidates(scores)
                scores[:, left] = processor(self.tokens, scores[:, left])
            else:
                scores = processor(self.tokens, scores)
            is_sparse = self._is_alone and type(processor) is transformers.TopKLogitsWarper
        return scores

    @staticmethod
    def advance(group: "dict[Decoding, Tensor]") -> Tensor:
        """Given scores, returns [rows, 3]: the token, whether the draw failed, and whether it goes on."""
        first, counts = next(iter(group)), [len(own) for own in group.values()]
        scores = _join(group.values())
        for processor in first._shared_processors:
            scores = processor(None, scores)
        if first._script.config.do_sample and not first._is_alone:
            # What `torch.multinomial` does, but with each call's generator, and without its checks' waits.
            noise = torch.empty_like(weights := scores.softmax(-1))
            for call, own in zip(group, noise.split(counts), strict=True):
                own.exponential_(generator=call._generator)
            best, chosen = weights.div_(noise).max(-1)
            failed = best.isnan()
        else:
            chosen = first._draw_alone(scores) if first._script.config.do_sample else scores.argmax(-1)
            failed = torch.zeros_like(chosen, dtype=torch.bool)
        chosen = _join(call._extend(own) for call, own in zip(group, chosen.split(counts), strict=True))
        return torch.stack([chosen, failed.long(), _join(call._is_open for call in group).long()], 1)

    def settle(self, outcomes: list[list[int]]) -> None:
        """Takes its rows of what `advance` returned."""
        self.latest, failed, is_open = map(list, zip(*outcomes, strict=True))
        if any(failed):
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")  # as torch's
        self._close(is_open)

    def _draw_alone(self, scores: Tensor) -> Tensor:
        """transformers spends a random number on every score. Only exact weights are worth doing the same."""
        if self._is_exact:
            return torch.multinomial(scores.softmax(-1), 1, generator=self._generator)[:, 0]
        left = _candidates(scores)
        return left[torch.multinomial(scores[:, left].softmax(-1), 1, generator=self._generator)[:, 0]]

    def _extend(self, chosen: Tensor) -> Tensor:
        if self.padded_rows:
            chosen = torch.where(self._is_open, chosen, self._script.config._pad_token_tensor)
        self.tokens = torch.cat([self.tokens, chosen[:, None]], dim=1)
        if not self._has_users_criteria:
            self._judge()
        return chosen

    def _judge(self) -> None:
        self._is_open = self._is_open & ~self._script.criteria(self.tokens, None)

    def _close(self, is_open: list[int]) -> None:
        closed = {row for row, flag in enumerate(is_open) if not flag}
        self.is_finished = len(closed) == len(is_open)
        if self._pads:
            self.padded_rows = closed


@torch.inference_mode()
def choose_tokens(logits: dict[Decoding, list[Tensor]]) -> dict[Decoding, Exception]:
    """Gives each call its next tokens, from a [vocabulary] for each row. Returns the calls that failed."""
    errors: dict[Decoding, Exception] = {}

    @contextmanager
    def failing(*calls: Decoding) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            errors.update(dict.fromkeys(calls, error))

    groups: dict[Hashable, dict[Decoding, Tensor]] = {}
    for call, rows in logits.items():
        with failing(call):
            scores = call.process(rows)
            groups.setdefault(call.group, {})[call] = scores
    launched = []
    for group in groups.values():
        with failing(*group):
            launched.append((group, Decoding.advance(group)))
    for group, outcomes in launched:
        with failing(*group):
            unread = iter(outcomes.tolist())  # only the first group's waits
            for call in group:
                with failing(call):
                    call.settle([next(unread) for _ in logits[call]])
    return errors


def _is_row_wise(processor: object) -> bool:
    return type(processor) in _ROW_WISE_PROCESSORS


def _join(tensors: Iterable[Tensor]) -> Tensor:
    first, *others = tensors
    return torch.cat([first, *others]) if others else first


def _candidates(scores: Tensor) -> Tensor:
    """The tokens that some row may still choose."""
    return (scores.amax(0) != -torch.inf).nonzero()[:, 0]
