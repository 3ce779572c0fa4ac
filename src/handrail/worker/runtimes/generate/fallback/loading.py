"""Loads a checkpoint into transformers' own model, with its matrices held as the engine holds them."""

import copy
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.initialization import meta_device_safe_creation_ops

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import EngineOptions, Weights
from handrail.engine.budget import check_memory, refusing_overflow
from handrail.engine.checkpoint_files import StoredTensors, read_json, reading
from handrail.engine.loader import open_weights
from handrail.engine.models.checkpoint import LayerInventory, WeightScope
from handrail.engine.models.quantised import check_quantisation, unpack
from handrail.engine.models.stored_names import module_tensors
from handrail.engine.ops import choose_gpu_ops, choose_ops, describe_ops
from handrail.engine.ops.devices import find_device
from handrail.worker.runtimes.generate.fallback.architecture import Architecture
from handrail.worker.runtimes.generate.fallback.filling import fill_model
from handrail.worker.runtimes.generate.loaded_weights import reading_unmapped, unmap_weights
from handrail.worker.runtimes.generate.replies.defaults import has_generation_config

# A config may name a kernel on the Hub for these, which is remote code.
_DEFAULT_KERNELS = {"attn_implementation": None, "experts_implementation": None}


def check_options(options: EngineOptions, reason: str) -> None:
    find_device(options.device)  # first, as a missing device may be the very reason
    runs = f"This model runs on transformers, as {reason}"
    if options.cache_bytes is not None:
        raise HandrailError(f"{runs}; there --cache-memory does not apply.", ErrorCode.UNSUPPORTED)
    if options.draft_model is not None:
        raise HandrailError(f"{runs}; there --draft does not apply.", ErrorCode.UNSUPPORTED)


def load_model(
    folder: Path, architecture: Architecture, options: EngineOptions
) -> tuple[Any, dict[str, str]]:
    """The model, and the summary's lines on its weights."""
    with refusing_overflow(find_device(options.device)):
        try:
            model, details = _load_packed(folder, architecture, options)
        except HandrailError as error:
            stored = _find_quantisation(architecture.config)
            if error.code is not ErrorCode.UNSUPPORTED or not stored:
                raise
            if options.weights not in (Weights.AUTO, Weights.EXACT):
                message = f"{error.message} So its weights cannot become {options.weights.value}."
                raise HandrailError(message, ErrorCode.UNSUPPORTED) from None
            model, details = None, {"weights": str(stored.get("quant_method", "quantised"))}
        if model is None:  # here, since the error's frames hold whatever had been loaded
            model = _load_as_stored(folder, architecture, find_device(options.device))
    return model, details


def _load_packed(
    folder: Path, architecture: Architecture, options: EngineOptions
) -> tuple[Any, dict[str, str]]:
    config = copy.deepcopy(architecture.config)
    stored = {"quantization_config": _find_quantisation(config)}
    keeps_codes = check_quantisation(stored)
    ops = choose_ops(options.weights, options.device, stored_quantised=keeps_codes)
    check_memory(folder, "engine", ops.weights, ops.device)
    tensors = unpack(stored, open_weights(folder, ops, options))
    if ops.device.type != "cpu":  # some models, such as T5, overflow in a type that they were not saved in
        ops = choose_gpu_ops(ops.weights, ops.device, config.dtype or _find_type(tensors))
    kind, dtype = architecture.model_class, ops.place(torch.empty(0)).dtype
    with reading("model", folder):
        with torch.device("meta"), meta_device_safe_creation_ops():
            if architecture.is_remote:
                model = kind.from_config(config, dtype=dtype, trust_remote_code=True, **_DEFAULT_KERNELS)
            else:
                model = kind._from_config(config, dtype=dtype, **_DEFAULT_KERNELS)
        root = WeightScope(module_tensors(model, tensors), ops, LayerInventory())
        fill_model(model.eval().requires_grad_(False), root, keeps_codes=keeps_codes)
        model.generation_config = _read_generation_config(folder)
    _read_needed_floats(model)
    details = describe_ops(ops, stored_quantised=keeps_codes)
    details["kernels"] = details.pop("ops")
    return model, details


def _find_quantisation(config: Any) -> Any:
    parts = config, config.get_text_config(decoder=True)
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def _find_type(tensors: Mapping[str, Tensor]) -> torch.dtype:
    return next(one.dtype for one in tensors.values() if one.is_floating_point())


def _read_generation_config(folder: Path) -> Any:
    if has_generation_config(folder):
        return transformers.GenerationConfig.from_pretrained(folder)
    return transformers.GenerationConfig.from_model_config(read_json(folder / "config.json"))


def _read_needed_floats(model: Any) -> None:
    """Code that uses a matrix in a way of its own gets it now, while the files are surely as they were."""
    tokens = torch.ones((1, 2), dtype=torch.long, device=model.device)
    with suppress(Exception), torch.no_grad():  # it may want a picture; a request will say so
        model(input_ids=tokens, **({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}))


def _load_as_stored(folder: Path, architecture: Architecture, device: torch.device) -> Any:
    """For a quantisation that only transformers reads, with the library of its makers."""
    check_memory(folder, "pipeline", Weights.EXACT, device)
    StoredTensors(folder)  # it names a damaged file, which transformers does not
    transformers.logging.disable_progress_bar()
    with reading("model", folder), reading_unmapped(), _without_adapter(folder) as plain:
        model, report = architecture.model_class.from_pretrained(
            plain,
            config=architecture.config,
            dtype=torch.float32 if device.type == "cpu" else "auto",
            device_map={"": device},
            weights_only=True,
            use_kernels=False,  # on a GPU it would fetch others unasked, and fail with no network
            ignore_mismatched_sizes=True,  # they are reported below
            output_loading_info=True,
            trust_remote_code=architecture.is_remote,
            **_DEFAULT_KERNELS,
        )
    if unfit := sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]):
        raise HandrailError(f"The weight '{unfit[0]}' in {folder} is missing, or does not fit config.json.")
    unmap_weights(model)
    vars(model).pop("generate", None)  # a repository's own would pass over the request's options
    return model.eval()


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """transformers would put an adapter that lies beside a checkpoint into the base model itself."""
    with tempfile.TemporaryDirectory() as links:
        for file in folder.iterdir():
            if file.name != "adapter_config.json":
                (Path(links) / file.name).symlink_to(file.absolute())
        yield Path(links)
