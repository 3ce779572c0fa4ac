"""What a live model is made of at this moment. It is taken before every call, and reads no weight."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.pytorch_utils import Conv1D

from handrail.engine.seq2seq import ARCHITECTURES
from handrail.patches.accelerate.fallback import FallbackError
from handrail.patches.accelerate.modifications import (
    check_class,
    check_functions,
    check_global_hooks,
    check_implementations,
    check_module,
    describe,
)
from handrail.patches.accelerate.settings import SettingsReader

_LORA_LAYERS = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")}
_FOUR_BIT_LAYER = ("bitsandbytes.nn.modules", "Linear4bit")


@dataclass(frozen=True, slots=True)
class ModuleInfo:
    kind: type | None  # None: a linear layer in four bits
    settings: dict[str, object]  # such as a norm's epsilon


@dataclass(frozen=True, slots=True)
class ModelStructure:
    """All but the values. An adapter is no part of it."""

    modules: dict[str, ModuleInfo] = field(default_factory=dict)
    tensor_names: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class LoraLayer:
    module: Any
    names_by_row: list[str] | None  # from `adapter_names=`


@dataclass(frozen=True, slots=True)
class ModelSnapshot:
    structure: ModelStructure = field(default_factory=ModelStructure)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    quant_states: dict[str, Any] = field(default_factory=dict)  # by the name of the 4-bit tensor
    lora_layers: dict[str, LoraLayer] = field(default_factory=dict)
    tables: set[str] = field(default_factory=set)  # the names of embeddings' weights
    kinds: set[type] = field(default_factory=set)

    @property
    def watched(self) -> list[Tensor]:
        """With the scales and code tables of 4-bit tensors. Scales may be quantised in turn."""
        states = [*self.quant_states.values()]
        states += [state.state2 for state in states if state.nested]
        parts = [part for state in states for part in (state.absmax, state.code, state.offset)]
        return [*self.tensors.values(), *(part for part in parts if isinstance(part, Tensor))]


def check_architecture(model: Any) -> None:
    """Of a model that generates."""
    family = model.config.model_type
    _check_origin(model)
    mappings = (MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    known = ARCHITECTURES if model.config.is_encoder_decoder else [one.get(family) for one in mappings]
    if type(model).__name__ not in known:
        raise FallbackError(f"the engine does not have the architecture '{family}'")


def _check_origin(model: Any) -> None:
    if not type(model).__module__.startswith("transformers.models."):
        raise FallbackError("its class is not transformers' own")


def take_snapshot(model: Any) -> ModelSnapshot:
    _check_origin(model)
    check_global_hooks()
    check_functions()
    snapshot = ModelSnapshot()
    _visit("", model, snapshot, SettingsReader())
    for one in snapshot.kinds:
        check_class(one)
    snapshot.structure.tensor_names.extend(snapshot.tensors)
    return snapshot


def take_unadapted_snapshot(model: Any) -> ModelSnapshot:
    """An adapter changes no structure, so one that is added later would not show as a change."""
    if (snapshot := take_snapshot(model)).lora_layers:
        raise FallbackError("the engine takes adapters only on causal models; merge this one")
    return snapshot


def check_against_config(model: Any, structure: ModelStructure) -> None:
    """The engine builds from the config, so the model must still be what transformers builds from it."""
    with torch.device("meta"):
        blank = type(model)(copy.deepcopy(model.config)).eval()
    if getattr(model, "pooler", True) is None:  # a head that has no use for one builds its encoder without
        blank.pooler = None
    expected = take_snapshot(blank).structure
    for name in [*expected.modules, *structure.modules]:
        found, wanted = structure.modules.get(name), expected.modules.get(name)
        if found is None or wanted is None:
            raise FallbackError(f"{describe(name)} has been {'added' if found else 'removed'}")
        if found.kind is None and wanted.kind in (nn.Linear, Conv1D):
            continue
        if found.kind is not wanted.kind:
            kind = f"{found.kind.__module__}.{found.kind.__name__}" if found.kind else "4-bit layer"
            raise FallbackError(f"{describe(name)} is a {kind}")
        for key, value in wanted.settings.items():
            if found.settings.get(key) != value:
                raise FallbackError(f"the {key} of {describe(name)} is not what the config gives")
    if odd := set(structure.tensor_names) ^ set(expected.tensor_names):
        raise FallbackError(f"the weight '{min(odd)}' has been added or removed")


def _visit(name: str, module: Any, snapshot: ModelSnapshot, settings: SettingsReader) -> None:
    snapshot.kinds.add(kind := type(module))
    names_by_row = check_module(name, module)
    origin = (kind.__module__, kind.__name__)
    if origin in _LORA_LAYERS and name not in snapshot.lora_layers:
        snapshot.lora_layers[name] = LoraLayer(module, names_by_row)
        _visit(name, module.base_layer, snapshot, settings)
        return
    prefix, is_four_bit = f"{name}." if name else "", origin == _FOUR_BIT_LAYER
    if module.training and kind is not nn.Linear and not is_four_bit:
        raise FallbackError("the model is in training mode; call its eval()")
    if isinstance(module, transformers.PreTrainedModel):
        check_implementations(module)
    elif isinstance(module, nn.Embedding):
        snapshot.tables.add(f"{prefix}weight")
    snapshot.structure.modules[name] = ModuleInfo(None if is_four_bit else kind, settings.read(module))
    for key, tensor in (*module._parameters.items(), *module._buffers.items()):
        if is_four_bit and key == "weight" and getattr(tensor, "quant_state", None) is not None:
            snapshot.quant_states[prefix + key] = tensor.quant_state
        elif tensor is not None and type(tensor) not in (nn.Parameter, Tensor):
            raise FallbackError(f"the weight '{prefix}{key}' is a {type(tensor).__name__}")
        if tensor is not None:
            snapshot.tensors[prefix + key] = tensor
    for key, child in module._modules.items():
        if child is not None:
            _visit(prefix + key, child, snapshot, settings)
