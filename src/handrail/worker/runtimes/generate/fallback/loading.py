"""Loads a checkpoint's weights into transformers' own model, as the operator's options say."""

from pathlib import Path
from typing import Any

import torch
import transformers

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import EngineOptions, Weights
from handrail.engine.budget import check_memory
from handrail.engine.checkpoint_files import StoredTensors, reading
from handrail.engine.ops.devices import find_device, half_type
from handrail.worker.runtimes.generate.fallback.architecture import Architecture
from handrail.worker.runtimes.generate.loaded_weights import reading_unmapped, unmap_weights


def check_options(options: EngineOptions, reason: str) -> None:
    find_device(options.device)  # first, as a missing device may be the very reason
    runs = f"This model runs on transformers, as {reason}"
    if options.weights in (Weights.INT8, Weights.INT4):
        message = f"{runs}; there --weights may be auto, exact or nf4, but not {options.weights.value}."
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    if options.cache_bytes is not None:
        raise HandrailError(f"{runs}; there --cache-memory does not apply.", ErrorCode.UNSUPPORTED)
    if options.draft_model is not None:
        raise HandrailError(f"{runs}; there --draft does not apply.", ErrorCode.UNSUPPORTED)


def load_model(folder: Path, architecture: Architecture, options: EngineOptions) -> tuple[Any, str]:
    """The model, and what to call its weights."""
    device = find_device(options.device)
    weights, quantising = _choose_weights(architecture.config, options.weights, device)
    check_memory(folder, "fallback", options.weights, device)
    StoredTensors(folder)  # it names a damaged file, which transformers does not
    transformers.logging.disable_progress_bar()
    with reading("model", folder), reading_unmapped():
        model, report = architecture.model_class.from_pretrained(
            folder,
            config=architecture.config,
            dtype=torch.float32 if device.type == "cpu" else "auto",
            device_map={"": device},
            weights_only=True,
            # A config may name a kernel on the Hub for these, which is remote code.
            attn_implementation=None,
            experts_implementation=None,
            use_kernels=False,  # on a GPU it would fetch others unasked, and fail with no network
            ignore_mismatched_sizes=True,  # they are reported below
            output_loading_info=True,
            trust_remote_code=architecture.is_remote,
            **quantising,
        )
    if unfit := sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]):
        raise HandrailError(f"The weight '{unfit[0]}' in {folder} is missing, or does not fit config.json.")
    unmap_weights(model)
    vars(model).pop("generate", None)  # a repository's own would pass over the request's options
    return model.eval(), weights


def _choose_weights(config: Any, asked: Weights, device: torch.device) -> tuple[str, dict[str, Any]]:
    if stored := getattr(config, "quantization_config", None):
        kind = stored.get("bnb_4bit_quant_type") if stored.get("load_in_4bit") else None
        kind = str(kind or stored.get("quant_method", "quantised"))
        if asked is Weights.NF4 and kind != "nf4":
            raise HandrailError(f"This checkpoint is already quantised ({kind}), so it cannot become nf4.")
        return kind, {}
    if asked is not Weights.NF4:
        return Weights.EXACT.value, {}
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.float32 if device.type == "cpu" else half_type(device),
    )
    return asked.value, {"quantization_config": nf4}
