"""The base model, or the model with one adapter: all that answers a request."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from handrail.core.errors import HandrailError
from handrail.engine.checkpoint_files import read_json, reading
from handrail.inputs.generation import media_of
from handrail.worker.runtimes.generate.context import ContextLimits
from handrail.worker.runtimes.generate.fallback.generation_config import GenerationOptions
from handrail.worker.runtimes.generate.media_processor import MediaProcessor
from handrail.worker.runtimes.generate.preparation import Preparation
from handrail.worker.runtimes.generate.replies import ReplyFactory
from handrail.worker.runtimes.generate.replies.defaults import has_generation_config
from handrail.worker.runtimes.generate.tokens import TextEncoder

_TOKEN_OPTIONS = ("bos_token_id", "pad_token_id", "decoder_start_token_id")


@dataclass(frozen=True, slots=True)
class FallbackVariant:
    model: Any
    options: GenerationOptions
    text: TextEncoder
    media: MediaProcessor | None  # None: it reads text only
    replies: ReplyFactory

    def build_inputs(
        self, preparation: Preparation, context: ContextLimits, held: ExitStack
    ) -> dict[str, Any]:
        """The tensors that `generate` takes. Close `held` when they are no longer needed."""
        # With media too, as this refuses an overlong text before the processor would tokenise it.
        tokens = self.text.encode(preparation)
        context.check(len(tokens))
        if self.media and media_of(preparation.request):
            inputs = self.media.build(self.text, preparation, held)
            context.check(inputs["input_ids"].shape[1])
            return inputs
        count = len(self.model.get_input_embeddings().weight)
        if strays := [token for token in tokens if not 0 <= token < count]:
            ids = f"this model's ids run from 0 to {count - 1}"
            raise HandrailError(f"The prompt has the token {strays[0]}, but {ids}.")
        input_ids = torch.tensor([tokens])
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


def read_generation_config(adapter: Path, base: Any) -> Any:
    if not has_generation_config(adapter):
        return copy.deepcopy(base)
    with reading("generation_config.json", adapter):
        own = GenerationConfig.from_dict(read_json(adapter / "generation_config.json"))
    for name in _TOKEN_OPTIONS:
        if getattr(own, name) is None:
            setattr(own, name, getattr(base, name))
    return own
