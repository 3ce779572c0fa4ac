"""From logits to events: how a request's tokens are chosen, and how they are told to its client."""

from pathlib import Path
from typing import Any

from handrail.core.requests import GenerationRequest
from handrail.core.runtime import Call
from handrail.engine.models.checkpoint import Config
from handrail.runtimes.generate.replies.defaults import read_defaults
from handrail.runtimes.generate.replies.reply import Reply


class Replies:
    """Any thread may use it."""

    def __init__(self, folder: Path, config: Config, tokenizer: Any, context_tokens: int) -> None:
        self._defaults = read_defaults(folder, config)
        self._tokenizer = tokenizer
        self._context_tokens = context_tokens

    def open(self, call: Call, request: GenerationRequest, prompt: list[int]) -> Reply:
        """Refuses what cannot be honoured, and does the slow work that must not hold up a step."""
        limit = self._defaults.token_limit(request.max_new_tokens, len(prompt), self._context_tokens)
        sampler = self._defaults.sampler(request.sampling)
        return Reply(call, request, prompt, self._decode, self._defaults.end_tokens, limit, sampler)

    def _decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )
