"""The base model, or the model with one adapter: all that answers a request."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from handrail.engine.checkpoint_files import read_json, reading
from handrail.worker.runtimes.generate.fallback.adapters import adapt_model
from handrail.worker.runtimes.generate.fallback.generation_config import GenerationOptions
from handrail.worker.runtimes.generate.fallback.prompts import InputBuilder
from handrail.worker.runtimes.generate.replies import ReplyFactory
from handrail.worker.runtimes.generate.replies.defaults import has_generation_config
from handrail.worker.runtimes.generate.tokenizers import Tokenizers
from handrail.worker.runtimes.generate.tokens import TextEncoder

_TOKEN_OPTIONS = ("bos_token_id", "pad_token_id", "decoder_start_token_id")


@dataclass(frozen=True, slots=True)
class FallbackVariant:
    model: Any
    options: GenerationOptions
    text: TextEncoder
    prompts: InputBuilder
    replies: ReplyFactory


def adapt_variant(base: FallbackVariant, tokenizers: Tokenizers, folder: Path) -> FallbackVariant:
    text = tokenizers.encoder_of(folder)
    defaults = tokenizers.defaults_of(folder, text, refuses_unimplemented=False)
    model = adapt_model(base.model, folder, tokenizers.count_own_tokens(text))
    model.generation_config = _read_generation_config(folder, base.options.stored)
    model.generation_config.eos_token_id = sorted(defaults.end_tokens) or None
    options = GenerationOptions(model)
    prompts = base.prompts.with_text(text, len(model.get_input_embeddings().weight))
    return FallbackVariant(
        model, options, text, prompts, tokenizers.replies_for(defaults, text, options.logit_count)
    )


def _read_generation_config(adapter: Path, base: Any) -> Any:
    if not has_generation_config(adapter):
        return copy.deepcopy(base)
    with reading("generation_config.json", adapter):
        own = GenerationConfig.from_dict(read_json(adapter / "generation_config.json"))
    for name in _TOKEN_OPTIONS:
        if getattr(own, name) is None:
            setattr(own, name, getattr(base, name))
    return own
