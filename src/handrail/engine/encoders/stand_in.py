"""A second tree of a model's modules, over the same tensors, in which parts can be exchanged."""

import copy
import re
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from handrail.engine.encoders.attention import exchange_attention
from handrail.engine.encoders.stack import refuse
from handrail.engine.models.checkpoint import LayerInventory, WeightScope
from handrail.engine.models.decoder import PackedBatch
from handrail.engine.models.lowering.graph import LoweringError
from handrail.engine.models.modules.step import ModuleStep, StepSlot
from handrail.engine.models.modules.tower_layers import is_plain_product, read_product
from handrail.engine.ops.interface import Ops, Role

_LAYERS_OUTPUTS = ("output_hidden_states", "output_attentions")


def copy_modules(model: Any) -> Any:
    tensors = [*model.parameters(), *model.buffers()]
    is_float32 = all(one.dtype is torch.float32 for one in model.parameters())
    if not (is_float32 and all(one.is_cpu for one in tensors)):
        raise LoweringError("is not in float32 on the CPU")
    if any(one.training for one in model.modules()):
        raise LoweringError("is in training mode")
    if any(re.search("dynamic|longrope", str(getattr(one, "rope_type", ""))) for one in model.modules()):
        raise LoweringError("rotates a text by the length of the longest beside it")
    stand_in = copy.deepcopy(model, {id(one): one for one in tensors})
    exchange_attention(stand_in)
    for module in stand_in.modules():
        if isinstance(module, PreTrainedModel):
            module.forward = _guard(module.forward, module.config)
        elif isinstance(module, nn.MultiheadAttention) and module.batch_first:
            module.forward = partial(_attend_one_by_one, module.forward)  # type: ignore[method-assign]
    return stand_in


def find_layers(module: nn.Module) -> Iterator[nn.ModuleList]:
    """The outermost lists that have attention in them."""
    if not isinstance(module, nn.ModuleList):
        for child in module.children():
            yield from find_layers(child)
    elif any("Attention" in type(one).__name__ for one in module.modules()):
        yield module


def exchange_products(stand_in: Any, ops: Ops, role: Role, most_weights: float) -> None:
    """Those around the layers. In torch, a row's product would depend on how many rows there are."""
    slot = StepSlot()
    slot.step = ModuleStep(PackedBatch([], [], [], []), {}, None)
    for name, module in list(stand_in.named_modules()):
        if is_plain_product(module) and module.weight.numel() <= most_weights:
            scope = WeightScope(module.state_dict(prefix=f"{name}."), ops, LayerInventory(), role)
            stand_in.set_submodule(name, exchanged := read_product(scope, name, module))
            slot.attach(exchanged)


def _attend_one_by_one(forward: Callable[..., Any], *given: Tensor, **options: Any) -> Any:
    """SigLIP pools with torch's own layer, whose products depend on the size of the batch."""
    if len(given) != 3 or any(isinstance(one, Tensor) for one in options.values()):
        return forward(*given, **options)
    results = [forward(*parts, **options) for parts in zip(*(one.split(1) for one in given), strict=True)]
    return tuple(None if some[0] is None else torch.cat(some) for some in zip(*results, strict=True))


def _guard(forward: Callable[..., Any], config: Any) -> Callable[..., Any]:
    @wraps(forward)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        for name in _LAYERS_OUTPUTS:
            if getattr(config, name, False) if kwargs.get(name) is None else kwargs[name]:
                raise refuse(f"was asked to {name.replace('_', ' ')}")
        with torch.no_grad():
            return forward(*args, **kwargs)

    return guarded
