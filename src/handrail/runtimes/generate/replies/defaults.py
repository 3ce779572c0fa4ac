"""The checkpoint's generation config: what holds where a request is silent."""

import secrets
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from handrail.core.requests import Sampling
from handrail.engine.models.checkpoint import Config, require
from handrail.engine.sampling import Sampler
from handrail.runtimes.generate.checkpoint import read_json

# Options that would change the tokens, each with the value at which it does nothing.
_NOT_IMPLEMENTED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "stop_strings": [],
    "suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
_NEUTRAL = {"do_sample": False, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}


@dataclass(frozen=True, slots=True)
class Defaults:
    sampling: dict[str, Any]
    end_tokens: frozenset[int]
    max_new_tokens: int | None
    max_length: int | None

    def sampler(self, asked: Sampling) -> Sampler:
        chosen = self.sampling | _without_nulls(asdict(asked))
        seed = secrets.randbits(63) if asked.seed is None else asked.seed
        return Sampler(
            temperature=chosen["temperature"] if chosen["do_sample"] else 0,
            top_k=chosen["top_k"],
            top_p=chosen["top_p"],
            repetition_penalty=chosen["repetition_penalty"],
            generator=torch.Generator().manual_seed(seed),
        )

    def token_limit(self, asked: int | None, prompt_tokens: int, context_tokens: int) -> int:
        """How many tokens to generate at most. A reply always ends where the context does."""
        until_max_length = max((self.max_length or context_tokens) - prompt_tokens, 1)
        return min(asked or self.max_new_tokens or until_max_length, context_tokens - prompt_tokens)


def read_defaults(folder: Path, config: Config) -> Defaults:
    file = folder / "generation_config.json"
    stored = _without_nulls(read_json(file)) if file.exists() else {}
    require(stored, **_NOT_IMPLEMENTED)
    ends = stored.get("eos_token_id", config.get("text_config", config).get("eos_token_id"))
    return Defaults(
        sampling={name: stored.get(name, neutral) for name, neutral in _NEUTRAL.items()},
        end_tokens=frozenset([ends] if isinstance(ends, int) else ends or []),
        max_new_tokens=stored.get("max_new_tokens"),
        max_length=stored.get("max_length"),
    )


def _without_nulls(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
