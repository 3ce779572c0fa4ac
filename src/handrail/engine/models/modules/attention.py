"""Paged attention behind transformers' `AttentionInterface`.

One traced run tells what each call asks for. The calls of every later step must come in the same order.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from handrail.engine.blocks import Span
from handrail.engine.models.checkpoint import unsupported
from handrail.engine.models.modules.step import Attend, step_of
from handrail.engine.ops.interface import Attention, AttentionLayer, Heads, Ops

PAGED, TRACED = "handrail", "handrail_traced"  # only the second has masks
# Tensors that models hand to every implementation, and that do not change the result.
_IDLE_OPTIONS = {"position_ids", "cache_position", "logits_to_keep", "input_ids"}


@dataclass(frozen=True, slots=True)
class _MaskRule:
    """Stands in for a mask. A model that computes with it fails the trace, as it should."""

    allows: Callable[..., Tensor]  # takes the indices of the batch, the head, the query and the key


@dataclass(frozen=True, slots=True)
class AttentionCall:
    heads: Heads  # a smaller value is padded to the size of a key, and both to an even size
    layer: AttentionLayer


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    attend = step_of(module).attend
    assert attend is not None
    return attend(query, key, value, attention_mask, options), None


AttentionInterface.register(PAGED, _attend)
AttentionInterface.register(TRACED, _attend)
AttentionMaskInterface.register(TRACED, lambda mask_function, **_: _MaskRule(mask_function))


def trace_attention(calls: list[AttentionCall], context_tokens: int) -> Attend:
    """Adds each call to the list."""

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        (batch, query_count, rows, size), kv_count = query.shape, key.shape[1]
        if batch != 1 or key.shape[2] != rows or value.shape[1] != kv_count or query_count % kv_count:
            raise unsupported("shape of attention", [list(one.shape) for one in (query, key, value)])
        if not isinstance(mask, _MaskRule):
            raise unsupported("attention mask", "one of its own making")
        sinks = options.pop("s_aux", None)
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _IDLE_OPTIONS:
                raise unsupported("input to attention", name)
        padded = max(size, value.shape[3])
        heads = Heads(query_count, kv_count, padded + padded % 2)
        window, scale = _find_window(mask, context_tokens), options.get("scaling") or size**-0.5
        layer = AttentionLayer(window, scale=scale, soft_cap=options.get("softcap"), sinks=sinks)
        calls.append(AttentionCall(heads, layer))
        return query.new_zeros(1, rows, query_count, value.shape[3])

    return attend


def _find_window(mask: _MaskRule, context_tokens: int) -> int | None:
    """From the mask, since not every model tells its window to the attention."""
    zero, keys = torch.zeros(1, dtype=torch.int64), torch.arange(context_tokens)
    window = int(mask.allows(zero, zero, keys[-1:], keys).sum())
    for query in (0, 1, context_tokens // 2, context_tokens - 2, context_tokens - 1):
        if not torch.equal(
            mask.allows(zero, zero, zero + query, keys), (keys <= query) & (keys > query - window)
        ):
            raise unsupported("attention mask", "neither causal nor a sliding window")
    return window if window < context_tokens else None


class ModuleKvCache:
    """A cache for each shape of heads. All number their blocks alike."""

    def __init__(self, ops: Ops, calls: Sequence[AttentionCall], block_count: int) -> None:
        self._calls = calls
        self._caches = {
            heads: ops.kv_cache(heads, [call.layer for call in calls if call.heads == heads], block_count)
            for heads in dict.fromkeys(call.heads for call in calls)
        }

    def attention(self, spans: Sequence[Span]) -> Attend:
        turns = self._take_turns({heads: one.attention(spans, None) for heads, one in self._caches.items()})

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
            call, paged, index = next(turns)
            size, rows = call.heads.size, query.shape[2]
            parts = (query, key, value)
            padded = (
                one if one.shape[3] == size else functional.pad(one, (0, size - one.shape[3]))
                for one in parts
            )
            qkv = torch.cat([one.transpose(1, 2) for one in padded], dim=2).view(rows, -1)
            return paged(index, qkv).view(1, rows, -1, size)[..., : value.shape[3]].contiguous()

        return attend

    def _take_turns(self, steps: dict[Heads, Attention]) -> Iterator[tuple[AttentionCall, Attention, int]]:
        used: Counter[Heads] = Counter()
        for call in self._calls:
            yield call, steps[call.heads], used[call.heads]
            used[call.heads] += 1
