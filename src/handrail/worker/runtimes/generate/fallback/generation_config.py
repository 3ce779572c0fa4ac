"""Shares a generation config's options between the reply and `generate`, so that each applies once."""

import copy
import secrets
from dataclasses import asdict, replace
from typing import Any

import transformers

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import GenerationRequest, Sampling

# What a request may override, each with the value at which it does nothing.
_SAMPLING: dict[str, Any] = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": None,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
}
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
        self._separate_prompt = bool(model.config.is_encoder_decoder)
        self.logit_count: int = model.config.get_text_config(decoder=True).vocab_size
        # What a reply reads from a config, and a composite one keeps in its parts.
        self.facts = {} if stored.eos_token_id is None else {"eos_token_id": stored.eos_token_id}
        # `generate` fills whatever a call leaves unset from the model's config, so it must be unset there.
        model.generation_config = copy.deepcopy(stored)
        late = () if self.uses_beams else (*_LATE, "watermarking_config")
        for name in (*_SAMPLING, *_CLEARED, *late):
            setattr(model.generation_config, name, None)

    def complete(self, request: GenerationRequest, prompt_tokens: int) -> GenerationRequest:
        """Fills in the defaults, which an older checkpoint keeps in config.json."""
        if self.uses_beams:
            _check_fit_for_beams(request)
        defaults = {name: getattr(self.stored, name) for name in _SAMPLING}
        defaults["seed"] = secrets.randbits(32)
        asked = {name: value for name, value in asdict(request.sampling).items() if value is not None}
        limit = self.stored.max_new_tokens if request.max_new_tokens is None else request.max_new_tokens
        # A decoder of its own starts from one token, which counts towards the length.
        room = (self.stored.max_length or 0) - (1 if self._separate_prompt else prompt_tokens)
        if limit is None and room > 0:
            limit = room
        stops = self.stored.stop_strings or ()
        stop = (*request.stop, *([stops] if isinstance(stops, str) else stops))
        return replace(request, sampling=Sampling(**defaults | asked), max_new_tokens=limit, stop=stop)

    def arguments(self, request: GenerationRequest) -> dict[str, Any]:
        """For `generate`. The request has been completed."""
        if not self.uses_beams:
            # With no end token to pad with, `generate` must be given another, though one reply needs none.
            endless: dict[str, Any] = {"eos_token_id": [], "pad_token_id": self.stored.pad_token_id or 0}
            return endless if request.ignore_eos else {}
        names = _SAMPLING if _samples(request.sampling) else ("repetition_penalty",)
        asked = {name: getattr(request.sampling, name) for name in names}
        return {name: _SAMPLING[name] if value is None else value for name, value in asked.items()}

    def watermark(self) -> list[Any]:
        config = self.stored.watermarking_config
        return [config.construct_processor(self.logit_count, "cpu")] if config else []

    def cutoffs(self, sampling: Sampling) -> list[Any]:
        """Processors that mask tokens. Their output is scaled by the temperature, so only the mask counts."""
        values = {name: getattr(self.stored, name) for name in _LATE if _samples(sampling)}
        cuts = [_LATE[name](value) for name, value in values.items() if value and value < 1]
        return cuts and [transformers.TemperatureLogitsWarper(float(sampling.temperature or 1)), *cuts]


def _samples(sampling: Sampling) -> bool:
    return bool(sampling.do_sample) and sampling.temperature != 0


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
