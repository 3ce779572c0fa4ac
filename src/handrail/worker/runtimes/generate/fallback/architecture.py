"""What a checkpoint's config says it is: which class of transformers runs it, and how much it can read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.checkpoint_files import check_remote_code, read_json, reading
from handrail.engine.models.context import count_context, read_trained_length
from handrail.targets.remote_code import needs_remote_code, trusts_remote_code
from handrail.worker.runtimes.generate.context import ContextLimits

# In this order, because a model that sees is often listed as a text model too.
_FAMILIES: tuple[tuple[Any, bool], ...] = (
    (modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, True),
    (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, False),
    (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING, False),
)
# The keys of a config's auto_map, in the same order.
_REMOTE_FAMILIES = (
    ("AutoModelForImageTextToText", True),
    ("AutoModelForSeq2SeqLM", False),
    ("AutoModelForCausalLM", False),
)
_GENERATIVE_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


@dataclass(frozen=True, slots=True)
class Architecture:
    config: Any
    model_class: Any
    sees: bool
    is_remote: bool = False  # then `model_class` is the Auto class that finds the checkpoint's own


def read_architecture(folder: Path) -> Architecture:
    check_remote_code(folder)
    _check_known(read_json(folder / "config.json"))
    with reading("config.json", folder):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts_remote_code())
    for auto_class, sees in _REMOTE_FAMILIES if trusts_remote_code() else ():
        if auto_class in getattr(config, "auto_map", ()):
            return Architecture(config, getattr(transformers, auto_class), sees, is_remote=True)
    for mapping, sees in _FAMILIES:
        if type(config) in mapping and _was_saved_as(config, model_class := mapping[type(config)]):
            if model_class.main_input_name == "input_ids":
                return Architecture(config, model_class, sees)
            break
    name = (config.architectures or [config.model_type])[0]
    message = f"This checkpoint ({name}) does not generate text from a prompt; serve it with a handler.py."
    raise HandrailError(message, ErrorCode.UNSUPPORTED)


def measure_context(folder: Path, config: Any, max_total_tokens: int | None) -> ContextLimits:
    trained = read_trained_length(folder)
    prompt_tokens, reply_tokens = (count_context(config, trained, side) for side in ("encoder", "decoder"))
    most = max_total_tokens or max(prompt_tokens, reply_tokens)
    remedy = " (--max-total-tokens)" if most < prompt_tokens else ""
    return ContextLimits(
        min(prompt_tokens, most), min(reply_tokens, most), bool(config.is_encoder_decoder), remedy
    )


def _check_known(stored: dict[str, Any]) -> None:
    if (kind := str(stored.get("model_type"))) in transformers.CONFIG_MAPPING:
        return
    if "auto_map" not in stored:
        cause = f"transformers {transformers.__version__} does not know the model type '{kind}'"
        raise HandrailError(f"{cause}; serve it with a handler.py.", ErrorCode.UNSUPPORTED)
    if not trusts_remote_code():
        raise needs_remote_code()


def _was_saved_as(config: Any, model_class: Any) -> bool:
    """BERT and Whisper have causal classes too, but their checkpoints were not trained as those."""
    if not config.architectures:
        is_masked = type(config) in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING
        return not is_masked or config.is_encoder_decoder or getattr(config, "is_decoder", False)
    name = config.architectures[0]
    is_former_name = not hasattr(transformers, name) and name.endswith(_GENERATIVE_SUFFIXES)
    return bool(is_former_name or name == model_class.__name__)
