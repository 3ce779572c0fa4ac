"""A model's own vision tower, with our linear layers and, where only padding is masked, our attention.

The tower is every module outside the text decoder. Its weights are held in at least 8 bits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from handrail.engine.models.checkpoint import WeightScope, unsupported
from handrail.engine.models.modules.layers import HeldWeight
from handrail.engine.models.modules.step import step_of
from handrail.engine.models.modules.tree import exchange_linear
from handrail.engine.models.projection import Adapted, Projection
from handrail.engine.ops.interface import Heads, Ops, Role
from handrail.engine.pausing import is_pausable, pause

TOWER = "handrail_tower"
_PIECE_PRODUCTS = 2.5e9  # multiplications between two pauses: about 30 ms on two cores


class TowerLinear(nn.Module):
    """All the rows that pass through it together have one adapter."""

    def __init__(self, projection: Projection, shape: torch.Size, ops: Ops) -> None:
        super().__init__()
        self.projection, self.weight = projection, HeldWeight(shape, ops.place(torch.empty(0)))
        self._ops = ops
        self.out_features, self.in_features = shape[0], projection.inputs

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.reshape(-1, self.in_features).to(self.weight.dtype).contiguous()
        adapted = step_of(self).batch.adapted
        if step := _size_pieces(self._ops, len(rows), self.in_features * self.out_features):
            products = rows.new_empty(len(rows), self.out_features)
            for result, piece in zip(products.split(step), rows.split(step), strict=True):
                result.copy_(self.projection(piece, adapted))
                pause()
        else:
            products = self.projection(rows, adapted)
        return products.view(*hidden.shape[:-1], self.out_features).to(hidden.dtype)


class PatchLinear(TowerLinear):
    """A convolution whose stride is its size."""

    def __init__(self, projection: Projection, shape: torch.Size, ops: Ops) -> None:
        super().__init__(projection, shape, ops)
        self.kernel_size = self.stride = tuple(shape[2:])

    def forward(self, hidden: Tensor) -> Tensor:
        axes = len(self.kernel_size)
        for axis, size in enumerate(self.kernel_size, 2):
            hidden = hidden.unfold(axis, size, size)
        # [batch, channels, *grid, *patch] -> [batch, *grid, channels * patch]
        return super().forward(hidden.movedim(1, 1 + axes).flatten(1 + axes)).movedim(-1, 1)


def find_tower(model: Any) -> dict[str, nn.Module]:
    """Its modules by name, without those that hold the decoder."""
    text = {*model.get_decoder().modules(), model.get_input_embeddings(), model.get_output_embeddings()}
    return {name: module for name, module in model.named_modules() if text.isdisjoint(module.modules())}


def find_tower_configs(model: Any) -> list[Any]:
    """Those that no other module has."""
    tower = {*find_tower(model).values()}
    shared = {id(one.config) for one in model.modules() if hasattr(one, "config") and one not in tower}
    configs = {id(one.config): one.config for one in tower if hasattr(one, "config")}
    return [config for key, config in configs.items() if key not in shared]


def fill_tower(model: Any, root: WeightScope) -> None:
    """Exchanges its matrices. Tables of positions stay tensors, as towers interpolate them."""
    own = replace(root, role=Role.VISION)
    for name, module in find_tower(model).items():
        vars(module)["handrail_attend"] = partial(_attend_fully, root.ops)
        if isinstance(module, nn.Embedding):
            table = root.ops.place(root.read(f"{name}.weight", *module.weight.shape))
            module.weight = nn.Parameter(table, requires_grad=False)
        elif is_plain_product(module):
            model.set_submodule(name, read_product(own, name, module))
        elif isinstance(module, nn.Linear):
            exchange_linear(model, name, own)
            # PEFT adds an update to whatever a subclass's own code returns, and not to its product.
            del root.inventory.projections[name]  # so an adapter that changes it is refused
    for name, module in find_tower(model).items():
        if not root.ops.is_asynchronous:
            module.register_forward_pre_hook(lambda *_: pause())
        root.inventory.plain.update({f"{name}.{part}": Role.VISION for part in module._parameters})


@contextmanager
def own_weights(model: Any, adapted: Adapted) -> Iterator[None]:
    """Puts an adapter's norms and tables in the tower for a while. All the rows there have one adapter."""
    plain = adapted[0].adapter.plain if adapted else {}
    places = {name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in plain}
    kept = {name: module._parameters[part] for name, (module, part) in places.items()}
    try:
        for name, (module, part) in places.items():
            module._parameters[part] = plain[name].to(kept[name])
        yield
    finally:
        for name, (module, part) in places.items():
            module._parameters[part] = kept[name]


def stand_in_attention(model: Any) -> None:
    """For the proof: it mixes the same rows as the real one, in no time."""

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        mixed = (value + key + value.mean(2, keepdim=True)).repeat(1, query.shape[1] // key.shape[1], 1, 1)
        return ((mixed + query) / 2).transpose(1, 2).contiguous()

    for module in find_tower(model).values():
        vars(module)["handrail_attend"] = attend


def is_plain_product(layer: Any) -> bool:
    """A linear layer, or a convolution that cuts patches."""
    if type(layer) not in (nn.Conv2d, nn.Conv3d):
        return type(layer) is nn.Linear
    is_padded = layer.padding != "valid" and any(layer.padding)
    return layer.stride == layer.kernel_size and not is_padded and {layer.groups, *layer.dilation} == {1}


def read_product(own: WeightScope, name: str, layer: Any) -> TowerLinear:
    shape, bias = layer.weight.shape, layer.bias is not None
    if type(layer) is nn.Linear:
        return TowerLinear(own.project(shape[1], None, bias=bias, **{name: shape[0]}), shape, own.ops)
    return PatchLinear(own.project_patches(name, *shape, bias=bias), shape, own.ops)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """[pictures, heads, rows, size] -> [pictures, rows, heads, size]"""
    for name in ("softcap", "s_aux"):  # torch's attention would drop them
        if options.get(name) is not None:
            raise unsupported("input to the tower's attention", name)
    is_causal = options.get("is_causal")
    is_plain = (
        not (getattr(module, "is_causal", False) if is_causal is None else is_causal)
        and options.get("position_bias") is None
        and query.shape[2:] == key.shape[2:] == value.shape[2:]
    )
    attend, scale = vars(module)["handrail_attend"], options.get("scaling")
    if is_plain and attention_mask is None:
        return attend(query, key, value, scale), None
    if is_plain and _hides_only_padding(attention_mask, query):
        pictures = zip(query.split(1), key.split(1), value.split(1), attention_mask[:, 0, 0], strict=True)
        return torch.cat([_attend_padded(attend, *one, scale) for one in pictures]), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _hides_only_padding(mask: Tensor, query: Tensor) -> bool:
    """Asked on a CPU only, as a GPU would have to be waited for."""
    count, _, rows, _ = query.shape
    if mask.device.type != "cpu" or mask.dtype is not torch.bool or mask.shape != (count, 1, rows, rows):
        return False
    return bool(mask[:, 0, 0].any(1).all()) and (not mask.stride(2) or bool((mask == mask[:, :, :1]).all()))


def _attend_padded(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_seen: Tensor,
    scale: float | None,
) -> Tensor:
    """The rows that pad attend too, for a model that does not drop them."""
    key, value, mixed = (
        key[:, :, is_seen],
        value[:, :, is_seen],
        torch.empty_like(query).transpose(1, 2).contiguous(),
    )
    mixed[:, is_seen] = attend(query[:, :, is_seen], key, value, scale)
    padding = functional.scaled_dot_product_attention(
        query[:, :, ~is_seen], key, value, scale=scale, enable_gqa=True
    )
    mixed[:, ~is_seen] = padding.transpose(1, 2)
    return mixed


def _attend_fully(ops: Ops, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    count, query_count, rows, size = query.shape
    sharing = query_count // key.shape[1]
    if not (step := _size_pieces(ops, key.shape[1], 2 * count * sharing * rows * rows * size)):
        return _attend_heads(ops, query, key, value, scale)
    mixed = query.new_empty(count, rows, query_count, size)
    pieces = query.split(step * sharing, 1), key.split(step, 1), value.split(step, 1)
    for result, queries, keys, values in zip(mixed.split(step * sharing, 2), *pieces, strict=True):
        result.copy_(_attend_heads(ops, queries, keys, values, scale))
        pause()
    return mixed


def _attend_heads(ops: Ops, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    count, query_count, rows, size = query.shape
    heads = Heads(query_count, key.shape[1], size + size % 2)
    if abs((factor := (scale or size**-0.5) * heads.size**0.5) - 1) > 1e-9:
        query = query * factor
    pad = partial(functional.pad, pad=(0, 1)) if size % 2 else torch.as_tensor
    qkv = ops.place(torch.cat([pad(one).transpose(1, 2) for one in (query, key, value)], dim=2))
    mixed = ops.full_attention(heads, rows, count)(0, qkv.view(count * rows, -1))
    return mixed.view(count, rows, query_count, -1)[..., :size].contiguous().to(query.dtype)


def _size_pieces(ops: Ops, count: int, products: int) -> int | None:
    """How many of these rows or heads, each of so many products, to compute between pauses. None: all."""
    pieces = ceil(count * products / _PIECE_PRODUCTS)
    return ceil(count / pieces) if pieces > 1 and ops.is_batch_invariant and is_pausable() else None


AttentionInterface.register(TOWER, _attend)
AttentionMaskInterface.register(TOWER, sdpa_mask)
