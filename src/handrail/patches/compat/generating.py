"""Lets a whole generation config mean what it did in transformers 4, where each option held its default."""

import copy
import functools
import sys
from typing import Any

from handrail.patches.aliases import Function
from handrail.patches.compat.fixes import FixLog

# None was never a setting of these, as it is of top_k, so it shows that a whole config was unpacked.
_NEVER_NONE = ("num_beams", "num_return_sequences", "length_penalty")
_REMOVED_OPTIONS = ("forced_decoder_ids", "generation_kwargs", "_commit_hash", "_original_object_hash")


def with_old_defaults(generate: Function, fixes: FixLog) -> Function:
    """For `generate(**config.to_dict())`, where each unset option now overrides its default with None."""

    @functools.wraps(generate)
    def filled(*args: Any, **kwargs: Any) -> Any:
        transformers = sys.modules["transformers"]
        if transformers.__version__.startswith("4."):
            return generate(*args, **kwargs)
        if any(kwargs.get(name, 0) is None for name in _NEVER_NONE):
            fixes.note("the generation config's unset options take transformers 4's defaults")
            defaults = transformers.GenerationConfig._get_default_generation_params()
            kwargs = {name: defaults.get(name) if value is None else value for name, value in kwargs.items()}
        if idle := [name for name in _REMOVED_OPTIONS if name in kwargs and _is_idle(name, kwargs[name])]:
            fixes.note(f"left out {', '.join(idle)}, which generate() no longer takes")
            kwargs = {name: value for name, value in kwargs.items() if name not in idle}
        return generate(*args, **kwargs)

    return filled


def with_greedy_default(method: Function, fixes: FixLog) -> Function:
    """A pipeline now samples unless it is told not to, and sampling refuses a temperature of 0."""

    @functools.wraps(method)
    def greedy(*args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("generation_config")
        if config is not None and getattr(config, "temperature", None) == 0 and config.do_sample is None:
            fixes.note("the generation config's temperature is 0, so the pipeline does not sample")
            kwargs["generation_config"] = config = copy.copy(config)
            config.do_sample = False
        return method(*args, **kwargs)

    return greedy


def _is_idle(name: str, value: object) -> bool:
    return name.startswith("_") or not value
