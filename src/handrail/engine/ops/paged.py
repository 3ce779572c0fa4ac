"""Attention in torch. Keys and values are gathered from their blocks, for all decoding rows at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from handrail.engine.blocks import BLOCK_TOKENS, Span, blocks_for
from handrail.engine.ops.interface import AdaptedLayers, Attention, AttentionLayer, Heads, Prologue, RmsNorm
from handrail.engine.ops.prologues import apply_prologue, place_prologue

# A batch is padded to its longest sequence. It is divided rather than gather more keys than this.
MAX_GATHERED_KEYS = 2**16

_PlacedSpan = tuple[int, Span]  # with its first row


@dataclass(frozen=True, slots=True)
class _SpanBatch:
    """Spans of one length."""

    rows: Tensor  # [spans, length]
    slots: Tensor  # [spans, keys]: where their keys lie in a layer of the cache
    mask: Tensor  # [spans, 1, length * the queries that share a key head, keys]


class TorchKvCache:
    def __init__(
        self,
        heads: Heads,
        layers: Sequence[AttentionLayer],
        block_count: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._heads = heads
        self._windows = [layer.window for layer in layers]
        self._norms = [
            [place_prologue(norm, device, dtype) for norm in (layer.query_norm, layer.key_norm)]
            for layer in layers
        ]
        shape = (len(layers), block_count * BLOCK_TOKENS, heads.kv_count, heads.size)
        self._keys = torch.empty(shape, device=device, dtype=dtype)
        self._values = torch.empty_like(self._keys)

    def attention(self, spans: Sequence[Span], rotary: Tensor, adapted: AdaptedLayers = None) -> Attention:
        rotary = rotary.to(self._keys)
        new_slots = torch.tensor([slot for span in spans for slot in _new_slots(span)], device=rotary.device)
        batches = {
            window: [self._plan(group, window) for group in _group(spans, window)]
            for window in set(self._windows)
        }

        def attend(layer: int, qkv: Tensor) -> Tensor:
            queries, new_keys, new_values = _split_heads(self._heads, qkv)
            query_norm, key_norm = self._norms[layer]
            if adapted and (own := adapted.get(layer)):
                query_norm, key_norm = _over_heads(own.query_norm, qkv), _over_heads(own.key_norm, qkv)
            queries = _rotate(apply_prologue(query_norm, queries), rotary)
            keys, values = self._keys[layer], self._values[layer]
            keys[new_slots], values[new_slots] = (
                _rotate(apply_prologue(key_norm, new_keys), rotary),
                new_values,
            )
            mixed = qkv.new_empty(len(qkv), self._heads.query_count * self._heads.size)
            for batch in batches[self._windows[layer]]:
                mixed[batch.rows] = _attend(
                    queries[batch.rows], keys[batch.slots], values[batch.slots], batch.mask
                )
            return mixed

        return attend

    def _plan(self, group: Sequence[_PlacedSpan], window: int | None) -> _SpanBatch:
        device, spans = self._keys.device, [span for _, span in group]
        widest = max(blocks_for(span.end) for span in spans)
        tables = torch.tensor([[*span.blocks, *[0] * widest][:widest] for span in spans], device=device)
        facts = torch.tensor([(row, span.start, _oldest(span, window)) for row, span in group], device=device)
        first_rows, starts, oldest = facts.T[..., None]  # each [spans, 1]
        tokens = torch.arange(spans[0].length, device=device)
        seen = oldest + torch.arange(max(_key_count(span, window) for span in spans), device=device)
        ages = (starts + tokens)[:, :, None] - seen[:, None]
        mask = ages >= 0 if window is None else (ages >= 0) & (ages < window)
        # Padding repeats a sequence's last key: any other slot may hold NaN, which no mask hides.
        seen = torch.minimum(seen, starts + tokens[-1])
        slots = tables.gather(1, seen // BLOCK_TOKENS) * BLOCK_TOKENS + seen % BLOCK_TOKENS
        sharing = self._heads.query_count // self._heads.kv_count
        return _SpanBatch(first_rows + tokens, slots, mask.repeat_interleave(sharing, dim=1)[:, None])


def attend_all(heads: Heads, qkv: Tensor, tile_count: int) -> Tensor:
    queries, keys, values = (part.unflatten(0, (tile_count, -1)) for part in _split_heads(heads, qkv))
    return _attend(queries, keys, values, mask=None).flatten(0, 1)


def _over_heads(norm: RmsNorm | None, like: Tensor) -> Prologue:
    return None if norm is None else RmsNorm(norm.weight.to(like).unsqueeze(-2), norm.epsilon)


def _new_slots(span: Span) -> list[int]:
    places = (divmod(position, BLOCK_TOKENS) for position in range(span.start, span.end))
    return [span.blocks[block] * BLOCK_TOKENS + slot for block, slot in places]


def _oldest(span: Span, window: int | None) -> int:
    return 0 if window is None else max(0, span.start + 1 - window)


def _key_count(span: Span, window: int | None) -> int:
    return span.end - _oldest(span, window)


def _group(spans: Sequence[Span], window: int | None) -> Iterator[list[_PlacedSpan]]:
    placed = list(zip(accumulate((span.length for span in spans), initial=0), spans, strict=False))
    yield from ([(row, span)] for row, span in placed if span.length > 1)
    decoding = sorted((pair for pair in placed if pair[1].length == 1), key=lambda pair: -pair[1].end)
    while decoding:
        count = max(1, MAX_GATHERED_KEYS // _key_count(decoding[0][1], window))
        yield decoding[:count]
        decoding = decoding[count:]


def _split_heads(heads: Heads, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    counts = [heads.query_count, heads.kv_count, heads.kv_count]
    queries, keys, values = qkv.unflatten(1, (-1, heads.size)).split(counts, dim=1)
    return queries, keys, values  # each [rows, heads, size]


def _rotate(vectors: Tensor, rotary: Tensor) -> Tensor:
    cosines, sines = rotary[:, None].chunk(2, dim=2)
    first, second = vectors.chunk(2, dim=2)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=2)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Each is [spans, tokens, heads, size]; the result is [spans, tokens, heads * size].

    The queries that share a key head pass as more tokens of that head, so that no key is repeated.
    """
    length, kv_count = queries.shape[1], keys.shape[2]
    folded = queries.unflatten(2, (kv_count, -1)).transpose(1, 2).flatten(2, 3)
    mixed = functional.scaled_dot_product_attention(
        folded, keys.transpose(1, 2), values.transpose(1, 2), mask
    )
    return torch.unflatten(mixed, 2, (length, -1)).transpose(1, 2).flatten(2)
