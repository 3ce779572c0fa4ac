"""What adapter_config.json says."""

import math
import re
from dataclasses import fields

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.models.checkpoint import Config

MAX_RANK = 1024

# Options that we implement, that the saved weights already reflect, or that matter only in training.
# Any other of PEFT's has to be off, so one that a later PEFT adds is refused too.
_HARMLESS_OPTIONS = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("bias", "lora_bias", "modules_to_save", "trainable_token_indices"),
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform", "ensure_weight_tying"),
    *("lora_dropout", "eva_config", "qalora_group_size", "megatron_core", "fan_in_fan_out", "inference_mode"),
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "runtime_config", "task_type"),
}
ACCEPTED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    # The other ways to initialise change the base model's weights whenever the adapter is loaded.
    "init_lora_weights": (True, "eva", "gaussian", "orthogonal"),
}


def check_options(config: Config) -> None:
    for option, value in config.items():
        is_accepted = not value or option in _HARMLESS_OPTIONS or value in ACCEPTED_VALUES.get(option, ())
        if not is_accepted and _is_read_by_peft(option):
            message = f"the engine does not implement its {option} ({value!r})"
            raise HandrailError(message, ErrorCode.UNSUPPORTED)


def _is_read_by_peft(option: str) -> bool:
    from peft import LoraConfig  # slow, and most configs hold nothing to ask about

    return any(field.name == option for field in fields(LoraConfig))


def rank_and_scale(config: Config, names: tuple[str, ...]) -> tuple[int, float]:
    """`names` are the spellings of one layer's name, here and below."""
    rank = _for_layer(config.get("rank_pattern"), names, config.get("r", 8))
    alpha = _for_layer(config.get("alpha_pattern"), names, config.get("lora_alpha", 8))
    rank = check_rank(rank)
    if not (isinstance(alpha, int | float) and math.isfinite(alpha)):
        raise HandrailError(f"its lora_alpha is {alpha!r}, not a number")
    return rank, alpha / (rank**0.5 if config.get("use_rslora") else rank)


def check_rank(rank: object) -> int:
    if not (isinstance(rank, int) and 1 <= rank <= MAX_RANK):
        raise HandrailError(f"its rank is {rank!r}, not a whole number from 1 to {MAX_RANK}")
    return rank


def is_copied(config: Config, names: tuple[str, ...]) -> bool:
    """Whether the layer was trained as a copy, which no longer shares its weight with a tied layer."""
    endings = config.get("modules_to_save") or []
    if not (isinstance(endings, list) and all(isinstance(ending, str) for ending in endings)):
        raise HandrailError(f"its modules_to_save is {endings!r}, not a list of names")
    return any(name.endswith(tuple(endings)) for name in names)


def trained_tokens(config: Config, names: tuple[str, ...], token_count: int) -> list[int]:
    """An output layer that has no entry of its own is tied, and has the first."""
    given = tokens = config.get("trainable_token_indices")
    if isinstance(given, dict):
        own = (ids for ending, ids in given.items() if any(name.endswith(ending) for name in names))
        tokens = next(own, next(iter(given.values()), None))
    if not (isinstance(tokens, list) and all(type(one) is int and 0 <= one < token_count for one in tokens)):
        raise HandrailError(f"its trainable_token_indices are not a list of ids from 0 to {token_count - 1}")
    return tokens


def _for_layer(patterns: Config | None, names: tuple[str, ...], default: object) -> object:
    """A pattern is a regular expression for a name's last parts, and the first that fits decides."""
    try:
        for pattern, value in (patterns or {}).items():
            if any(re.search(rf"(^|\.)({pattern})$", name) for name in names):
                return value
    except (AttributeError, re.error) as error:
        raise HandrailError(f"{patterns!r} does not map patterns to numbers") from error
    return default
