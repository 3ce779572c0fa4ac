"""Builds a model's modules without weights, and fills them from a checkpoint one tensor at a time."""

import re
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from handrail.core.errors import HandrailError
from handrail.engine.checkpoint_files import LazyTensors, reader_of
from handrail.engine.models.checkpoint import Config, WeightScope, unsupported
from handrail.engine.models.modules.experts import exchange_experts
from handrail.engine.models.modules.layers import HeldWeight, PackedLinear, hold_weight, multiply_rows
from handrail.engine.models.projection import Projection
from handrail.engine.models.quantised import QuantisedReader, read_matrix
from handrail.engine.ops.interface import Role
from handrail.engine.ops.matrices import as_floats

# A trainer may leave the last four set. They change what a step returns beside its logits, and slow it down.
_UNUSED = {
    "quantization_config",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
}


def has_tower(config: Config) -> bool:
    """A config may also have a class for text alone, as which the checkpoint may have been saved."""
    model_type = str(config.get("model_type"))
    name = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
    if name is None or name != modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type):
        saved_as = (config.get("architectures") or [name])[0]
        return name is not None and (saved_as == name or not hasattr(transformers, saved_as))
    return "text_config" in config or "vision_config" in config


def find_model_class(config: Config) -> Any:
    """Needs only what config.json itself says."""
    name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(config.get("model_type")))
    if has_tower(config):
        name = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[config["model_type"]]
    saved_as = config.get("architectures") or [name]
    # A name that transformers no longer has is an earlier one of the same class.
    if (
        name is None
        or config.get("is_encoder_decoder")
        or (saved_as[0] != name and hasattr(transformers, saved_as[0]))
    ):
        raise unsupported("architecture", saved_as[0] or config.get("model_type"))
    return getattr(transformers, name)


def build_modules(config: Config, dtype: torch.dtype) -> Any:
    """Parameters are on the meta device. Buffers that no checkpoint holds have their values, on the CPU."""
    find_model_class(config)
    own = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_without_unused(config))
    auto: Any = (
        transformers.AutoModelForImageTextToText if has_tower(config) else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        model = auto.from_config(own, dtype=dtype, attn_implementation="eager", trust_remote_code=False)
    initialise_absent(model, model.state_dict().keys())
    return model.eval().requires_grad_(False)


def _without_unused(config: Config) -> dict[str, Any]:
    return {
        name: _without_unused(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _UNUSED
    }


def initialise_absent(model: Any, stored: Container[str]) -> None:
    """As from_pretrained does, on the CPU. The tensors that are `stored` are left on the meta device."""
    for name, tensor in _list_tensors(model):
        if name not in stored:
            set_tensor(model, name, torch.zeros_like(tensor, device="cpu"))
        elif not tensor.is_meta:  # torch.normal(), for one, ignores the default device
            set_tensor(model, name, tensor.to("meta"))
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()


def match_precise(model: Any, dtype: torch.dtype) -> re.Pattern[str]:
    """The names of the weights that transformers keeps in float32 beside a half type."""
    return re.compile("|".join(model._get_dtype_plan(dtype)).replace("*", ".*") or "$^")


def name_of(model: nn.Module, wanted: nn.Module) -> str:
    return next(str(name) for name, module in model.named_modules() if module is wanted)


def untangle(model: Any, root: WeightScope) -> WeightScope:
    """With every matrix as [outputs, inputs], and every tied weight under all its names but the output's."""
    readers = {name: reader_of(root.tensors, name) for name in root.tensors}
    output = f"{name_of(model, model.get_output_embeddings())}.weight"
    for names in model.all_tied_weights_keys.items():
        for name, other in (names, names[::-1]):
            if name not in readers and other in readers and name != output:
                readers[name] = readers[other]
    for layer, module in model.named_modules():
        name = f"{layer}.weight"
        if type(module) is Conv1D and name in readers and not isinstance(readers[name], QuantisedReader):
            root.inventory.transposed.add(name)
            readers[name] = partial(_transposed, readers[name])
        if isinstance(module, nn.Linear) and module.state_dict().keys() - {"weight", "bias"}:
            root.inventory.extended.add(layer)
    return replace(root, tensors=LazyTensors(readers))


def read_output_layer(model: Any, root: WeightScope, embeddings: Tensor) -> tuple[Projection, bool]:
    """With whether it is tied to the embeddings."""
    layer = model.get_output_embeddings()
    name, own = name_of(model, layer), replace(root, role=Role.OUTPUT)
    if not isinstance(layer, nn.Linear) or layer.out_features > len(embeddings):
        raise unsupported("output layer", layer)
    is_tied, (outputs, inputs) = f"{name}.weight" in model.all_tied_weights_keys, layer.weight.shape
    has_bias = layer.bias is not None and type(layer) is nn.Linear  # a subclass adds its own
    if is_tied and f"{name}.weight" not in root.tensors:
        bias = root.vector(f"{name}.bias", outputs) if has_bias else None
        return own.register(lambda: [embeddings], inputs, bias, None, {name: outputs}), is_tied
    return own.project(inputs, None, bias=has_bias, **{name: outputs}), is_tied


def fill_modules(model: Any, root: WeightScope) -> None:
    """Exchanges the matrices that are left, and reads all that is still on the meta device."""
    like = root.ops.place(torch.empty(0))
    exchange_experts(model, root)
    precise = match_precise(model, like.dtype)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear | Conv1D) and module.weight.is_meta:
            if not precise.search(f"{name}.weight"):
                exchange_linear(model, name, root)
        elif isinstance(module, nn.Embedding) and module.weight.is_meta:
            table = root.read(f"{name}.weight", *module.weight.shape).to(like.device)
            hold_weight(module, HeldWeight(table.shape, like, partial(_look_up, table, like.dtype)))
    for name, tensor in _list_tensors(model):
        if tensor.is_meta or name in root.tensors:  # a live model has buffers that files lack
            tensor = read_like(root, name, tensor.float() if precise.search(name) else tensor)
        set_tensor(model, name, tensor.to(like.device))


def exchange_linear(model: Any, name: str, root: WeightScope) -> None:
    layer, like = model.get_submodule(name), root.ops.place(torch.empty(0))
    outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]

    if "router" in name.split(".") or "Router" in type(layer).__name__:
        root = replace(root, role=Role.ROUTER)

    def read() -> Tensor:
        root.inventory.projections.pop(name, None)  # an adapter would not reach this copy
        return as_floats(read_matrix(root.tensors, f"{name}.weight"))

    if type(layer) in (nn.Linear, Conv1D):
        bias = None if layer.bias is None else root.ops.place(root.vector(f"{name}.bias", outputs))
        projection = root.project(inputs, None, bias=bias is not None, **{name: outputs})
        model.set_submodule(name, PackedLinear(projection, like, bias, read))
    elif isinstance(layer, nn.Linear):  # a subclass keeps its code and its bias
        multiply = partial(multiply_rows, layer, root.project(inputs, None, bias=False, **{name: outputs}))
        hold_weight(layer, HeldWeight(layer.weight.shape, like, multiply=multiply, read=read))


def _list_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]


def read_like(root: WeightScope, name: str, empty: Tensor) -> Tensor:
    if empty.is_floating_point():
        return root.read(name, *empty.shape).to(empty.dtype)
    if name not in root.tensors:
        raise HandrailError(f"The checkpoint has no weight '{name}'.")
    return root.tensors[name]


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    layer, _, part = name.rpartition(".")
    module = model.get_submodule(layer)
    if isinstance(getattr(module, part), nn.Parameter) and not isinstance(tensor, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=False)
    setattr(module, part, tensor)


def _transposed(read: Callable[[], Tensor]) -> Tensor:
    return read().T.contiguous()


def _look_up(table: Tensor, dtype: torch.dtype, indices: Tensor) -> Tensor:
    return table[indices].to(dtype)
