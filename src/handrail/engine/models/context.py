"""How many tokens a model reads, by one rule wherever it runs."""

from pathlib import Path
from typing import Any

import transformers

from handrail.engine.checkpoint_files import read_json

_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length", "seq_length")
_UNSTATED_TOKENS = 4096
_NO_LIMIT = 10**9  # a tokenizer that has none reports 10**30
TRAINED_LENGTH = "model_max_length"  # a config that is built for the engine carries the tokenizer's


def read_trained_length(folder: Path) -> int | None:
    """The tokenizer's limit. It stands in where positions are relative, and the config states none."""
    file = folder / "tokenizer_config.json"
    length = read_json(file).get(TRAINED_LENGTH) if file.exists() else None
    return length if isinstance(length, int) and 0 < length < _NO_LIMIT else None


def count_context(config: Any, trained_length: int | None, side: str = "decoder") -> int:
    """`config` is transformers' own object."""
    part = getattr(config, side, None) if config.is_encoder_decoder else None
    text = part if isinstance(part, transformers.PreTrainedConfig) else config
    text = getattr(text, "text_config", None) or text
    stated = [getattr(text, name, None) for name in (f"max_{side}_position_embeddings", *_NAMES)]
    count = next(
        one for one in (*stated, trained_length, _UNSTATED_TOKENS) if isinstance(one, int) and one > 0
    )
    return max(count, _stretched_by_yarn(getattr(text, "rope_parameters", None) or {}))


def _stretched_by_yarn(rope: dict[str, Any]) -> int:
    """Model cards have users add YaRN to a config, and leave its `max_position_embeddings` as it was."""
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return 0
    return int(rope.get("original_max_position_embeddings", 0) * rope["factor"])
