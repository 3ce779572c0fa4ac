"""What an encoder's layers ask of attention, read from their masks and from `AttentionInterface`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from handrail.engine.models.lowering.graph import LoweringError
from handrail.engine.ops.interface import AttentionLayer, Heads

PACKED = "handrail_encoder"
_LONGEST = 2**17  # tokens; a longer window counts as none
_IDLE_OPTIONS = {"position_ids", "token_type_ids", "logits_to_keep"}  # tensors that only pass through


@dataclass(frozen=True, slots=True, eq=False)
class PaddedMask:
    """Stands in for a mask. A model that computes with it fails the trace, as it should."""

    allows: Callable[..., Tensor]  # takes the indices of the batch, the head, the query and the key
    is_real: Tensor | None  # bool [batch, tokens]

    def joins_neighbours(self, count: int, length: int) -> bool:
        """It does not where a caller has packed texts itself, with positions that start again."""
        tokens = torch.arange(length)
        return bool(self.allows(torch.arange(count)[:, None], tokens[:1], tokens[1:], tokens[:-1]).all())


@dataclass(frozen=True, slots=True, eq=False)
class DistanceBias:
    """Stands in for a bias of [heads, queries, keys] that depends only on their distance."""

    table: Tensor  # as `AttentionLayer.distance_bias`


class AttentionForm(NamedTuple):
    heads: Heads
    layer: AttentionLayer
    causal: bool

    @property
    def uses_distances(self) -> bool:
        own = self.layer
        return any(one is not None for one in (own.window, own.lookahead, own.distance_bias))


def read_form(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> AttentionForm:
    (batch, query_count, rows, size), kv_count = query.shape, key.shape[1]
    if batch != 1 or not key.shape == value.shape == (1, kv_count, rows, size) or query_count % kv_count:
        raise LoweringError("attends to other rows than its tokens")
    sinks, bias = options.pop("s_aux", None), options.pop("position_bias", None)
    given = {name for name, one in options.items() if isinstance(one, Tensor)} - _IDLE_OPTIONS
    if given or isinstance(bias, Tensor) or not isinstance(mask, PaddedMask | None):
        raise LoweringError("gives its attention a mask or a bias of its own making")
    if mask is not None:
        window, lookahead = _find_band(mask)
    else:  # as in transformers' `sdpa`
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        window, lookahead = None, 0 if causal else None
    layer = AttentionLayer(
        window,
        scale=options.get("scaling"),
        soft_cap=options.get("softcap"),
        sinks=None if sinks is None else sinks.detach().clone(),
        lookahead=lookahead or None,
        distance_bias=bias and bias.table,
    )
    return AttentionForm(Heads(query_count, kv_count, size), layer, lookahead == 0)


def _find_band(mask: PaddedMask) -> tuple[int | None, int | None]:
    """The window and the lookahead."""
    keys = torch.arange(_LONGEST)
    queries = [0, 1, _LONGEST // 3, _LONGEST - 1]
    seen = [mask.allows(keys[:1], keys[:1], keys[at : at + 1], keys).expand(_LONGEST) for at in queries]
    window, lookahead = int(seen[-1].sum()), int(seen[0].sum()) - 1
    for at, row in zip(queries, seen, strict=True):
        if not torch.equal(row, (keys > at - window) & (keys <= at + lookahead)):
            raise LoweringError("has a mask that is neither whole, causal nor a sliding window")
    return window if window < _LONGEST else None, lookahead if lookahead < _LONGEST - 1 else None


def exchange_attention(model: Any) -> None:
    """For a copy of the model, with configs of its own."""
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = PACKED  # type: ignore[union-attr]
        if getattr(config, "use_cache", False):
            config.use_cache = False  # type: ignore[union-attr]
        if type(module).__name__ == "MPNetSelfAttention":
            module.forward = partial(_attend_as_mpnet, module)
        elif type(module).__name__ == "MPNetEncoder":
            # Its buckets end at a distance of 128, whatever the config says.
            module.compute_position_bias = _tabulate(module.compute_position_bias(torch.empty(1, 129)))
        elif getattr(module, "has_relative_attention_bias", False):  # T5 and its relatives
            length = module.relative_attention_max_distance + 1
            module.compute_bias = _tabulate(module.compute_bias(length, length))


def _tabulate(bias: Tensor) -> Callable[..., DistanceBias]:
    """bias: [1, heads, tokens, tokens], of so many that longer distances are like the longest."""
    found = DistanceBias(torch.cat([bias[0, :, 1:, 0].flip(1), bias[0, :, 0]], dim=1))
    return lambda *_, **__: found


def _attend_as_mpnet(
    module: Any, hidden: Tensor, mask: Any = None, position_bias: Any = None, **_: Any
) -> tuple[Tensor]:
    """Its own code does not use the interface."""
    shape = (module.num_attention_heads, -1)
    query, key, value = (
        one(hidden).unflatten(2, shape).transpose(1, 2) for one in (module.q, module.k, module.v)
    )
    mixed = _attend(module, query, key, value, mask, position_bias=position_bias)[0]
    return (module.o(mixed.flatten(2)),)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """Within the layers it is only ever traced. Outside, as in a pooling head, it is torch's."""
    if trace := vars(module).get("handrail_trace"):
        return trace(read_form(module, query, key, value, attention_mask, options), query, key, value), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(
    PACKED, lambda mask_function, attention_mask=None, **_: PaddedMask(mask_function, attention_mask)
)
