"""From a request to the tensors that `generate` takes."""

import copy
import threading
from contextlib import ExitStack
from typing import Any

import torch

from handrail.core.errors import HandrailError
from handrail.core.specs import FetchPolicy
from handrail.inputs.generation import media_of
from handrail.media.decoders import Decoders
from handrail.worker.runtimes.generate.downloads import Downloads
from handrail.worker.runtimes.generate.fallback.architecture import ContextLimits
from handrail.worker.runtimes.generate.fallback.media import MediaProcessor
from handrail.worker.runtimes.generate.preparation import Preparation, slot
from handrail.worker.runtimes.generate.tokens import TextEncoder

_REQUESTS_WITH_PIXELS = 2  # one that runs, and the next


class InputBuilder:
    """Any thread may use it. Without `decoders`, the model reads text only."""

    def __init__(
        self,
        text: TextEncoder,
        context: ContextLimits,
        embedding_count: int,
        decoders: Decoders | None,
        fetching: FetchPolicy,
    ) -> None:
        self._text = text
        self._context = context
        self._embedding_count = embedding_count
        self._decoders = decoders
        self._media = MediaProcessor(text.processor, decoders) if decoders else None
        self._downloads = Downloads(fetching)
        self._pixel_slots = threading.BoundedSemaphore(_REQUESTS_WITH_PIXELS)

    def with_text(self, text: TextEncoder, embedding_count: int) -> "InputBuilder":
        """For an adapter. The bounds on downloads and pixels stay shared."""
        other = copy.copy(self)
        other._text, other._embedding_count = text, embedding_count
        if self._decoders and text is not self._text:
            other._media = MediaProcessor(text.processor, self._decoders)
        return other

    def build(self, preparation: Preparation, held: ExitStack) -> dict[str, Any]:
        """Close `held` when the inputs are no longer needed."""
        # With media too, as this refuses an overlong text before the processor would tokenise it.
        tokens = self._text.encode(preparation)
        self._context.check(len(tokens))
        if media_of(preparation.request):
            inputs = self._build_with_media(preparation, held)
            self._context.check(inputs["input_ids"].shape[1])
            return inputs
        if strays := [token for token in tokens if not 0 <= token < self._embedding_count]:
            ids = f"this model's ids run from 0 to {self._embedding_count - 1}"
            raise HandrailError(f"The prompt has the token {strays[0]}, but {ids}.")
        input_ids = torch.tensor([tokens])
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}

    def _build_with_media(self, preparation: Preparation, held: ExitStack) -> dict[str, Any]:
        assert self._media is not None
        request, is_cancelled = preparation.request, preparation.is_cancelled
        if request.truncate:
            raise HandrailError("A prompt with images or videos cannot be truncated.")
        self._media.check(media_of(request))
        text = self._text.text_of(preparation)
        adds_special = self._text.adds_special_tokens(request, text)
        with self._downloads.fetch(preparation) as media:
            held.enter_context(slot(self._pixel_slots, is_cancelled))
            return self._media.process(text, media, is_cancelled, add_special_tokens=adds_special)
