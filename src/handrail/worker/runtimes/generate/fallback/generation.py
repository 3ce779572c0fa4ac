"""Drives transformers' `generate` for one reply.

The reply chooses each token, as it does on the engine. It does so as the last of the logits processors,
after the checkpoint's own, and leaves greedy search just that token to take.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature, LogitsProcessorList

from handrail.core.phases import Phase
from handrail.core.requests import GenerationRequest
from handrail.worker.runtimes.generate.fallback.generation_config import GenerationOptions
from handrail.worker.runtimes.generate.replies.reply import ReplyStream

# For a token that the checkpoint bans. It is finite so that a grammar which allows no other still has one.
_BANNED = -1e9
_SCORED_ROWS = 64


@dataclass(frozen=True, slots=True)
class FallbackJob:
    request: GenerationRequest
    inputs: dict[str, Any]
    reply: ReplyStream


class _StopGenerationError(Exception):
    """Leaves `generate` at once; a stopping criterion is heard only between tokens."""


@torch.no_grad()
def generate(
    model: Any, options: GenerationOptions, job: FallbackJob, is_unwanted: Callable[[], bool]
) -> None:
    """The reply's call has ended when this returns, unless it became unwanted."""
    job.reply.call.enter(Phase.PREFILL)
    inputs = BatchFeature(job.inputs).to(device=model.device, dtype=model.dtype)
    with suppress(_StopGenerationError), _interruptible(model, is_unwanted):
        if job.reply.scores_prompt:
            for rows in model(**inputs, use_cache=False).logits[0, :-1].split(_SCORED_ROWS):
                job.reply.score(rows.float().cpu())
        rules = job.reply.rules
        arguments = {**inputs, **options.arguments(job.request, rules.sampler)}
        arguments["max_new_tokens"] = rules.token_limit
        if options.uses_beams:
            _search(model, job, arguments)
        else:
            chooser = _Chooser(job.reply, options.watermark(), options.cutoffs(rules.sampler))
            model.generate(**arguments, logits_processor=[chooser])
        assert job.reply.call.ended, "generate stopped before the reply did"


class _Chooser:
    def __init__(self, reply: ReplyStream, watermark: list[Any], cutoffs: list[Any]) -> None:
        self._reply = reply
        self._watermark = LogitsProcessorList(watermark)
        self._cutoffs = LogitsProcessorList(cutoffs)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """input_ids: [1, tokens so far]; scores: [1, vocabulary]."""
        history: Any = input_ids.cpu()
        logits: Any = scores.float().cpu()
        logits = self._watermark(history, logits)
        logits = logits.masked_fill(self._cutoffs(history, logits).isneginf(), _BANNED)
        token = self._reply.choose(logits[0], history[0].tolist())
        self._reply.push(token)
        if self._reply.call.ended:
            raise _StopGenerationError
        only = torch.full_like(scores, -torch.inf)
        only[0, token] = 0
        return only


def _search(model: Any, job: FallbackJob, arguments: dict[str, Any]) -> None:
    lengths = []  # the first is that of the prompt, or of whatever a decoder starts from

    def note_length(input_ids: Tensor, scores: Tensor) -> Tensor:
        lengths.append(input_ids.shape[1])
        job.reply.call.enter(Phase.DECODE)
        return scores

    torch.manual_seed(job.reply.rules.seed or 0)  # nothing else in this process draws from it meanwhile
    best = model.generate(**arguments, logits_processor=[note_length])[0]
    for token in best[lengths[0] :].tolist():
        job.reply.push(token)


@contextmanager
def _interruptible(model: Any, is_unwanted: Callable[[], bool]) -> Iterator[None]:
    """Checks before every layer, as one pass over a long prompt or a video can take minutes."""

    def check(*_: object) -> None:
        if is_unwanted():
            raise _StopGenerationError

    stacks = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    with ExitStack() as hooks:
        for module in (model, *(layer for stack in stacks for layer in stack)):
            hooks.enter_context(module.register_forward_pre_hook(check))
        yield
