"""From a request to the tensors that `generate` takes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import GenerationRequest
from handrail.core.specs import FetchPolicy
from handrail.media.decoders import Decoders
from handrail.media.fetching import Fetcher
from handrail.media.network import Network
from handrail.media.process import POLL_S
from handrail.runtimes.generate.fallback.architecture import Context
from handrail.runtimes.generate.fallback.pictures import Pictures
from handrail.runtimes.generate.tokens import TextEncoder, media_of

_REQUESTS_WITH_PIXELS = 2  # one that runs, and the next


class Prompts:
    """Any thread may use it. Without `decoders`, the model reads text only."""

    def __init__(
        self,
        text: TextEncoder,
        context: Context,
        embedding_count: int,
        decoders: Decoders | None,
        fetching: FetchPolicy,
    ) -> None:
        self._text = text
        self._context = context
        self._embedding_count = embedding_count
        self._pictures = Pictures(text.processor, decoders) if decoders else None
        self._fetcher = Fetcher(fetching, Network())
        self._pixel_slots = threading.BoundedSemaphore(_REQUESTS_WITH_PIXELS)

    def build(
        self, request: GenerationRequest, is_cancelled: Callable[[], bool], held: ExitStack
    ) -> dict[str, Any]:
        """Close `held` when the inputs are no longer needed."""
        # With media too, as this refuses an overlong text before the processor would tokenise it.
        tokens = self._text.encode(request)
        self._context.check(len(tokens))
        if media_of(request):
            inputs = self._build_with_media(request, is_cancelled, held)
            self._context.check(inputs["input_ids"].shape[1])
            return inputs
        if strays := [token for token in tokens if not 0 <= token < self._embedding_count]:
            ids = f"this model's ids run from 0 to {self._embedding_count - 1}"
            raise HandrailError(f"The prompt has the token {strays[0]}, but {ids}.")
        input_ids = torch.tensor([tokens])
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}

    def _build_with_media(
        self, request: GenerationRequest, is_cancelled: Callable[[], bool], held: ExitStack
    ) -> dict[str, Any]:
        assert self._pictures is not None
        if request.truncate:
            raise HandrailError("A prompt with images or videos cannot be truncated.")
        self._pictures.check(media_of(request))
        media = self._fetcher.fetch(media_of(request), is_cancelled)
        held.enter_context(self._pixel_slot(is_cancelled))
        text, opening = self._text.text_of(request), self._text.tokenizer.bos_token
        is_opened = isinstance(request.prompt, tuple) and opening is not None and text.startswith(opening)
        return self._pictures.process(text, media, is_cancelled, add_special_tokens=not is_opened)

    @contextmanager
    def _pixel_slot(self, is_cancelled: Callable[[], bool]) -> Iterator[None]:
        while not self._pixel_slots.acquire(timeout=POLL_S):
            if is_cancelled():
                raise HandrailError("The request was cancelled.", ErrorCode.CANCELLED)
        try:
            yield
        finally:
            self._pixel_slots.release()
