"""Turns the config and weights of a PEFT LoRA adapter into updates for one network."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from hashlib import sha256

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.models import Network
from handrail.engine.models.checkpoint import Config
from handrail.engine.models.projection import Adapter, Projection
from handrail.engine.ops.interface import LowRankPart

MAX_RANK = 1024

_MATRIX_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Options that we implement, that the saved weights already reflect, or that matter only in training.
# Any other has to be off, so one that a later PEFT adds is refused too.
_HARMLESS_OPTIONS = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform", "ensure_weight_tying"),
    *("lora_dropout", "eva_config", "qalora_group_size", "megatron_core", "fan_in_fan_out", "inference_mode"),
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "runtime_config", "task_type"),
    "unsloth_fixed",
}
ACCEPTED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways to initialise change the base model's weights whenever the adapter is loaded.
    "init_lora_weights": (True, "eva", "gaussian", "orthogonal"),
}


def build_adapter(config: Config, tensors: Mapping[str, Tensor], network: Network) -> Adapter:
    _check_options(config)
    matrices = {}
    for stored_name, pair in sorted(_pair_matrices(tensors, network).items()):
        name = network.current_name(f"{stored_name}.").removesuffix(".")
        if network.inventory.is_unused(name):
            continue
        if (projection := network.inventory.projections.get(name)) is None:
            raise HandrailError(f"it changes '{stored_name}', which is no linear layer of this model")
        rank, scale = _rank_and_scale(config, (name, stored_name))
        down = _read(tensors, pair["A"], (rank, projection.inputs))
        matrices[name] = down, _read(tensors, pair["B"], (len(projection.outputs[name]), rank)) * scale
    if not matrices:
        raise HandrailError("it changes no layer that this model uses")
    return assemble_adapter(matrices, network)


def assemble_adapter(matrices: Mapping[str, tuple[Tensor, Tensor]], network: Network) -> Adapter:
    """For each layer, the `down` and `up` of a `LowRankPart`, contiguous and on the CPU."""
    parts: dict[Projection, list[LowRankPart]] = defaultdict(list)
    digest = sha256()
    for name, (down, up) in matrices.items():
        projection = network.inventory.projections[name]
        parts[projection].append(LowRankPart(projection.outputs[name].start, down, up))
        for piece in (f"{name} {len(down)}".encode(), down.numpy().data, up.numpy().data):
            digest.update(piece)
    return Adapter(digest.digest(), {one: one.linear.prepare_update(own) for one, own in parts.items()})


def _check_options(config: Config) -> None:
    for option, value in config.items():
        if value and option not in _HARMLESS_OPTIONS and value not in ACCEPTED_VALUES.get(option, ()):
            raise HandrailError(
                f"the engine does not implement its {option} ({value!r})", ErrorCode.UNSUPPORTED
            )


def _pair_matrices(tensors: Mapping[str, Tensor], network: Network) -> dict[str, dict[str, str]]:
    """For each layer, the names of its matrices A and B."""
    pairs: dict[str, dict[str, str]] = defaultdict(dict)
    for name in tensors:
        # PEFT saves the whole output layer beside its update, in case the vocabulary was resized.
        if name.endswith(".lm_head.base_layer.weight") and _same(tensors[name], network.read_output_weight()):
            continue
        if not (match := _MATRIX_NAME.fullmatch(name)):
            message = f"it holds '{name}', and the engine applies only low-rank matrices of linear layers"
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
        pairs[match[1]][match[2]] = name
    for layer, pair in pairs.items():
        if len(pair) < 2:
            raise HandrailError(f"it has only one of the two matrices of '{layer}'")
    return pairs


def _same(saved: Tensor, stored: Tensor) -> bool:
    """Training may have held the model in another floating type."""
    return torch.equal(saved, stored.to(saved.dtype))


def _rank_and_scale(config: Config, names: tuple[str, ...]) -> tuple[int, float]:
    rank = _for_layer(config.get("rank_pattern"), names, config.get("r", 8))
    alpha = _for_layer(config.get("alpha_pattern"), names, config.get("lora_alpha", 8))
    if not (isinstance(rank, int) and 1 <= rank <= MAX_RANK):
        raise HandrailError(f"its rank is {rank!r}, not a whole number from 1 to {MAX_RANK}")
    if not (isinstance(alpha, int | float) and math.isfinite(alpha)):
        raise HandrailError(f"its lora_alpha is {alpha!r}, not a number")
    return rank, alpha / (rank**0.5 if config.get("use_rslora") else rank)


def _for_layer(patterns: Config | None, names: tuple[str, ...], default: object) -> object:
    """A pattern is a regular expression for a name's last parts, and the first that fits decides."""
    try:
        for pattern, value in (patterns or {}).items():
            if any(re.search(rf"(^|\.)({pattern})$", name) for name in names):
                return value
    except (AttributeError, re.error) as error:
        raise HandrailError(f"{patterns!r} does not map patterns to numbers") from error
    return default


def _read(tensors: Mapping[str, Tensor], name: str, shape: tuple[int, int]) -> Tensor:
    matrix = tensors[name].detach().float().cpu().contiguous()
    if matrix.shape != shape:
        found = f"'{name}' has the shape {list(matrix.shape)}, not {list(shape)}"
        raise HandrailError(f"{found}: it was made for another model, or with another rank")
    if not matrix.isfinite().all():
        raise HandrailError(f"'{name}' holds a value that is not finite")
    return matrix
