"""Shares a generation config's options between the reply and `generate`, so that each applies once."""

import copy
from typing import Any

import transformers

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import GenerationRequest
from handrail.engine.sampling import Sampler
from handrail.worker.runtimes.generate.replies.defaults import SAMPLING

# transformers applies these only when it samples itself, or after the token has been chosen.
_LATE = {
    "top_h": transformers.TopHLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}
# transformers runs most of these only as remote code.
_REFUSED = ("constraints", "dola_layers", "force_words_ids", "max_time", "penalty_alpha", "token_healing")
# The reply applies the first four. The others change the speed or the form of the result, not its tokens.
_CLEARED = (
    *("max_length", "max_new_tokens", "num_return_sequences", "stop_strings"),
    *("assistant_early_exit", "cache_implementation", "prefill_chunk_size", "prompt_lookup_num_tokens"),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
    *("return_dict_in_generate", "use_mtp"),
)


class GenerationOptions:
    """Takes over a model's generation config. Any thread may use it."""

    def __init__(self, model: Any) -> None:
        self.stored = stored = model.generation_config
        refused = [name for name in _REFUSED if getattr(stored, name, None)]
        if refused := refused + ["num_beam_groups"] * ((stored.num_beam_groups or 1) > 1):
            message = f"This model's generation config sets {refused[0]}, which needs a handler.py."
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
        self.uses_beams = (stored.num_beams or 1) > 1
        self.logit_count: int = model.config.get_text_config(decoder=True).vocab_size
        # What a reply reads from a config, and a composite one keeps in its parts.
        self.facts = {} if stored.eos_token_id is None else {"eos_token_id": stored.eos_token_id}
        # `generate` fills whatever a call leaves unset from the model's config, so it must be unset there.
        model.generation_config = copy.deepcopy(stored)
        late = () if self.uses_beams else (*_LATE, "watermarking_config")
        for name in (*SAMPLING, *_CLEARED, *late):
            setattr(model.generation_config, name, None)

    def check(self, request: GenerationRequest) -> None:
        if self.uses_beams:
            _check_fit_for_beams(request)

    def arguments(self, request: GenerationRequest, sampler: Sampler) -> dict[str, Any]:
        """For `generate`, which samples only in a search."""
        if not self.uses_beams:
            # With no end token to pad with, `generate` must be given another, though one reply needs none.
            endless: dict[str, Any] = {"eos_token_id": [], "pad_token_id": self.stored.pad_token_id or 0}
            return endless if request.ignore_eos else {}
        if not sampler.temperature:
            return {"repetition_penalty": float(sampler.repetition_penalty)}
        values = {name: float(getattr(sampler, name)) for name in SAMPLING if name != "do_sample"}
        return values | {"do_sample": True, "top_k": sampler.top_k, "min_p": sampler.min_p or None}

    def watermark(self) -> list[Any]:
        config = self.stored.watermarking_config
        return [config.construct_processor(self.logit_count, "cpu")] if config else []

    def cutoffs(self, sampler: Sampler) -> list[Any]:
        """Processors that mask tokens. Their output is scaled by the temperature, so only the mask counts."""
        values = {name: getattr(self.stored, name) for name in _LATE if sampler.temperature}
        cuts = [_LATE[name](value) for name, value in values.items() if value and value < 1]
        return cuts and [transformers.TemperatureLogitsWarper(float(sampler.temperature)), *cuts]


def _check_fit_for_beams(request: GenerationRequest) -> None:
    """These act on one sequence as it grows, and a search has several until it ends."""
    asked = {
        "a grammar or response format": request.grammar,
        "tools": request.tools,
        "log-probabilities or token details": request.top_tokens is not None,
        "ignore_eos": request.ignore_eos,
        "logit_bias": request.sampling.logit_bias,
        "presence_penalty": request.sampling.presence_penalty,
        "frequency_penalty": request.sampling.frequency_penalty,
    }
    if names := [name for name, value in asked.items() if value]:
        message = f"This model's generation config asks for beam search, which cannot honour {names[0]}."
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
