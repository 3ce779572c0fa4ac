"""Paged attention behind transformers' `AttentionInterface`.

One traced run tells what each call asks for. The calls of every later step must come in the same order.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from handrail.engine.blocks import BLOCK_TOKENS, Span
from handrail.engine.models.checkpoint import unsupported
from handrail.engine.models.modules.masks import MaskRule, find_reach
from handrail.engine.models.modules.step import Attend, step_of
from handrail.engine.ops.interface import Attention, AttentionLayer, Heads, Ops

PAGED, TRACED = "handrail", "handrail_traced"  # only the second has masks
# Tensors that models hand to every implementation, and that do not change the result.
_IDLE_OPTIONS = {"position_ids", "cache_position", "logits_to_keep", "input_ids"}


@dataclass(frozen=True, slots=True)
class AttentionCall:
    heads: Heads  # a smaller value is padded to the size of a key, and both to an even size
    layer: AttentionLayer
    chunk: int | None  # as in `Reach`
    owner: int  # the call that keeps its keys and values: itself, or an earlier one that had the same


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    attend = step_of(module).attend
    assert attend is not None
    return attend(query, key, value, attention_mask, options), None


AttentionInterface.register(PAGED, _attend)
AttentionInterface.register(TRACED, _attend)
AttentionMaskInterface.register(TRACED, lambda mask_function, device, **_: MaskRule(mask_function, device))


def trace_attention(calls: list[AttentionCall], context_tokens: int) -> Attend:
    """Adds each call to the list."""
    reach_of = cache(partial(find_reach, context_tokens=context_tokens))
    seen: list[tuple[Tensor, Tensor, object]] = []  # each call's keys, values and way to attend

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        (batch, query_count, rows, size), kv_count = query.shape, key.shape[1]
        if batch != 1 or key.shape[2] != rows or value.shape[1] != kv_count or query_count % kv_count:
            raise unsupported("shape of attention", [list(one.shape) for one in (query, key, value)])
        if not isinstance(mask, MaskRule):
            raise unsupported("attention mask", "one of its own making")
        sinks = options.pop("s_aux", None)
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _IDLE_OPTIONS:
                raise unsupported("input to attention", name)
        padded = max(size, value.shape[3])
        heads = Heads(query_count, kv_count, padded + padded % 2)
        reach, scale = reach_of(mask), options.get("scaling") or size**-0.5
        layer = AttentionLayer(reach.window, scale=scale, soft_cap=options.get("softcap"), sinks=sinks)
        way = (heads, reach, scale, layer.soft_cap, id(sinks))
        seen.append((key, value, way))
        owner = next(at for at, one in enumerate(seen) if one[0] is key and one[1] is value and one[2] == way)
        calls.append(AttentionCall(heads, layer, reach.chunk, owner))
        return query.new_zeros(1, rows, query_count, value.shape[3])

    return attend


class ModuleKvCache:
    """A cache for each shape of heads and size of chunks. All number their blocks alike."""

    def __init__(self, ops: Ops, calls: Sequence[AttentionCall], block_count: int) -> None:
        layers: dict[tuple[Heads, int | None], list[AttentionLayer]] = defaultdict(list)
        self._turns: list[tuple[AttentionCall, int]] = []  # each call, and its layer in its cache
        for number, call in enumerate(calls):
            kept = layers[call.heads, call.chunk]
            if call.owner == number:
                self._turns.append((call, len(kept)))
                kept.append(call.layer)
            else:  # it stores the same keys and values in the same places again
                self._turns.append((call, self._turns[call.owner][1]))
        self._caches = {kind: ops.kv_cache(kind[0], kept, block_count) for kind, kept in layers.items()}

    def attentions(self, spans: Sequence[Span], *, causal: bool = True) -> list[Attention]:
        """One for each cache."""
        return [
            one.attention(_cut(spans, chunk), None, causal=causal) for (_, chunk), one in self._caches.items()
        ]

    def attend_with(self, attentions: Sequence[Attention]) -> Attend:
        steps = dict(zip(self._caches, attentions, strict=True))
        turns = iter(self._turns)

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
            call, index = next(turns)
            paged = steps[call.heads, call.chunk]
            size, rows = call.heads.size, query.shape[2]
            parts = (query, key, value)
            padded = (
                one if one.shape[3] == size else functional.pad(one, (0, size - one.shape[3]))
                for one in parts
            )
            qkv = torch.cat([one.transpose(1, 2) for one in padded], dim=2).view(rows, -1)
            return paged(index, qkv).view(1, rows, -1, size)[..., : value.shape[3]].contiguous()

        return attend


def _cut(spans: Sequence[Span], chunk: int | None) -> Sequence[Span]:
    """Each chunk passes as a sequence of its own. The rows have been rotated, so positions do not matter."""
    if chunk is None:
        return spans
    pieces = []
    for span in spans:
        edges = [span.start, *range(span.start - span.start % chunk + chunk, span.end, chunk), span.end]
        for start, end in pairwise(edges):
            blocks = span.blocks[(start - start % chunk) // BLOCK_TOKENS :]
            pieces.append(replace(span, start=start % chunk, length=end - start, blocks=blocks))
    return pieces
