"""Lets a whole generation config mean what it did in transformers 4, where each option held its default."""

import copy
import sys
from typing import Any

from handrail.patches.compat.fixes import FixLog

# None was never a setting of these, as it is of top_k, so it shows that a whole config was unpacked.
_NEVER_NONE = ("num_beams", "num_return_sequences", "length_penalty")
_REMOVED_OPTIONS = ("forced_decoder_ids", "generation_kwargs", "_commit_hash", "_original_object_hash")


def fill_old_defaults(args: list[Any], kwargs: dict[str, Any], fixes: FixLog) -> None:
    """For `generate(**config.to_dict())`, where each unset option now overrides its default with None."""
    transformers = sys.modules["transformers"]
    if transformers.__version__.startswith("4."):
        return
    if any(kwargs.get(name, 0) is None for name in _NEVER_NONE):
        fixes.note("the generation config's unset options take transformers 4's defaults")
        defaults = transformers.GenerationConfig._get_default_generation_params()
        kwargs.update({name: defaults.get(name) for name, value in kwargs.items() if value is None})
    if idle := [name for name in _REMOVED_OPTIONS if name in kwargs and _is_idle(name, kwargs[name])]:
        fixes.note(f"left out {', '.join(idle)}, which generate() no longer takes")
        for name in idle:
            del kwargs[name]


def default_to_greedy(args: list[Any], kwargs: dict[str, Any], fixes: FixLog) -> None:
    """A pipeline now samples unless it is told not to, and sampling refuses a temperature of 0."""
    config = kwargs.get("generation_config")
    if config is not None and getattr(config, "temperature", None) == 0 and config.do_sample is None:
        fixes.note("the generation config's temperature is 0, so the pipeline does not sample")
        kwargs["generation_config"] = config = copy.copy(config)
        config.do_sample = False


def _is_idle(name: str, value: object) -> bool:
    return name.startswith("_") or not value
