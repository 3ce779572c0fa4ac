"""Lets transformers prepare a call as usual, and stops it where it would first run the model.

So defaults, lengths, masks, logits processors and stopping criteria are transformers' own. This dry run is
on a stand-in for the model and without the streamer, and leaves no trace.
"""

import copy
import functools
import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from handrail.patches.accelerate.fallback import FallbackError, raise_if_signalled
from handrail.patches.aliases import Function

_MODEL_ARGUMENTS = {"input_ids", "attention_mask"}
_CALL_ARGUMENTS = {"self", "inputs", "generation_config", "stopping_criteria", "streamer", "kwargs"}
_CACHES = (None, "dynamic", "static", "hybrid", "hybrid_chunked", "sliding_window")
# Options that end up in transformers' processors and criteria, or that its decoding loop does not read.
# Any other has to be off, so one that a later transformers adds is refused too.
_KNOWN_OPTIONS = {
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff"),
    *("eta_cutoff", "repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size"),
    *("encoder_no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "suppress_tokens"),
    *("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "remove_invalid_values"),
    *("renormalize_logits", "exponential_decay_length_penalty", "num_return_sequences"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("use_cache", "max_cache_len", "compile_config", "disable_compile", "early_stopping", "length_penalty"),
    *("_from_model_config", "_commit_hash", "transformers_version"),
}
_COPIED_ARGUMENTS = {"inputs", "input_ids", *_KNOWN_OPTIONS}
_STEPS = (
    "_validate_model_kwargs",
    "_validate_generation_mode",
    "_maybe_prepare_encoder_kwargs_for_generation",
)


@dataclass(frozen=True, slots=True)
class PreparedCall:
    """What transformers' decoding loop would have been given."""

    tokens: Tensor  # [rows, length]; each prompt is there `config.num_return_sequences` times
    mask: Tensor | None
    pictures: dict[str, Any]  # for the prompts, not repeated
    positions: Tensor | None  # likewise; [prompts, length], after any other axes
    processors: Any
    criteria: Any
    config: Any


class _DryRunMixin:
    """Goes ahead of a model's class. Its instances share the model's modules and configs."""

    picture_names: frozenset[str]
    pictures: dict[str, Any]
    positions: Tensor | None

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise FallbackError("this version of transformers runs the model while it prepares a call")

    def _validate_model_kwargs(self, arguments: dict[str, Any]) -> None:
        super()._validate_model_kwargs(dict(arguments))  # type: ignore[misc]
        for name, value in arguments.items():
            if value is not None and name not in _MODEL_ARGUMENTS | self.picture_names:
                raise FallbackError(f"the engine does not take '{name}'")

    def _validate_generation_mode(self, mode: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        super()._validate_generation_mode(mode, config, *args, **kwargs)  # type: ignore[misc]
        if mode.value not in ("greedy_search", "sample"):
            raise FallbackError(f"the engine does not do {mode.value.replace('_', ' ')}")
        for option, neutral in _neutral_values().items():
            if option not in _KNOWN_OPTIONS and getattr(config, option) not in neutral:
                raise FallbackError(f"the engine does not implement '{option}'")

    def _maybe_prepare_encoder_kwargs_for_generation(
        self, inputs: Tensor, arguments: dict[str, Any], *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        taken = {name: arguments.pop(name, None) for name in sorted(self.picture_names)}
        self.pictures = {name: value for name, value in taken.items() if value is not None}
        self.positions = arguments.pop("position_ids", None)
        return arguments

    def _prepare_cache_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """The engine has its own."""

    def _sample(
        self,
        tokens: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> PreparedCall:
        if rest.get("synced_gpus"):
            raise FallbackError("the engine does not take 'synced_gpus'")
        mask = rest.get("attention_mask")
        return PreparedCall(
            tokens,
            mask,
            self.pictures,
            self.positions,
            logits_processor,
            stopping_criteria,
            generation_config,
        )


def read_arguments(
    generate: Function, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """All by name, if none of them is beyond the engine whatever the config says."""
    try:
        bound = inspect.signature(generate).bind(model, *args, **kwargs).arguments
    except TypeError:
        raise FallbackError("transformers refuses the call's arguments") from None
    for name, value in bound.items():
        is_off = value is None or value is False or (isinstance(value, list) and not value)
        if name not in _CALL_ARGUMENTS and not is_off:
            raise FallbackError(f"the engine does not take '{name}'")
    if kwargs.get("cache_implementation") not in _CACHES:
        raise FallbackError("the engine does not implement 'cache_implementation'")
    others: dict[str, Any] = bound.pop("kwargs", {})
    del bound["self"]
    return bound | others


def prepare_call(
    generate: Function, model: Any, arguments: dict[str, Any], picture_names: frozenset[str]
) -> PreparedCall:
    """picture_names: the arguments that the engine's tower takes."""
    kind: type = type(model)
    stand_in: Any = object.__new__(_dry_run_class(kind))
    vars(stand_in).update(vars(model), picture_names=picture_names)
    try:
        # Processors hold on to these, and with --overlap the user's code runs on meanwhile.
        copies = {name: copy.deepcopy(arguments[name]) for name in arguments.keys() & _COPIED_ARGUMENTS}
        prepared: PreparedCall = generate(stand_in, **{**arguments, **copies, "streamer": None})
    except FallbackError:
        raise
    except Exception as error:
        raise_if_signalled(error)
        raise FallbackError("transformers refuses the call's arguments") from None
    return prepared


@functools.cache
def _dry_run_class(kind: type) -> type:
    for step in (*_STEPS, "_sample"):
        if not hasattr(kind, step):
            raise FallbackError(f"this version of transformers has no '{step}'")
    return type(kind.__name__, (_DryRunMixin, kind), {"__module__": kind.__module__})


@functools.cache
def _neutral_values() -> dict[str, tuple[object, ...]]:
    """For each option that transformers has, the values at which it does nothing."""
    defaults = GenerationConfig._get_default_generation_params()
    neutral = {option: (None, False, defaults.get(option)) for option in vars(GenerationConfig())}
    return {**neutral, "cache_implementation": _CACHES, "guidance_scale": (None, 1)}
