"""Attention in torch. Decoding rows read the cache in place; a prompt's rows go to torch's fused attention.

`embedding_bag` is a weighted sum of chosen rows of a table, and copies none of them. A block's keys lie
transposed, so their scores are such a sum, weighted by the query. So is the mix of the block's values.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from handrail.engine.blocks import BLOCK_TOKENS, Span, blocks_for
from handrail.engine.ops.devices import upload
from handrail.engine.ops.interface import AdaptedLayers, Attention, AttentionLayer, Heads, Prologue, RmsNorm
from handrail.engine.ops.prologues import apply_prologue, place_prologue

# Each visit of a row to a block takes a copy of the query. Rows are divided rather than make more at once.
MAX_VISITS = 2**11
# On a CPU, copying so many keys for a lone row is quicker than the calls that read them in place.
FEW_KEYS = 256
# Without cuDNN's, which builds a graph for each new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Reader(NamedTuple):
    """A row that reads the cache in place."""

    row: int
    blocks: Sequence[int]
    seen: slice  # positions within them


class _Visits(NamedTuple):
    """Some readers, with one visit for each block of each, in order."""

    rows: Tensor  # [readers]
    firsts: Tensor  # [readers]: where their visits begin
    numbers: Tensor  # [visits]: 0, 1, 2 and so on
    readers: Tensor  # [visits]
    blocks: Tensor  # [visits, 1, 1]
    unseen: Tensor  # [visits, 1, BLOCK_TOKENS]
    slots: Tensor  # the same shape. An unseen one may hold NaN, so a seen one stands in for it.

    def reduce(self, table: Tensor, mode: str) -> Tensor:
        """[visits, n] -> [readers, n]. Unlike `index_add`, it sums in a fixed order on a GPU."""
        return functional.embedding_bag(self.numbers, table, self.firsts, mode=mode)

    def spread(self, values: Tensor) -> Tensor:
        """[readers, n] -> [visits, n, 1]."""
        return values.index_select(0, self.readers).unsqueeze(2)


class _Chunk(NamedTuple):
    """A span for the fused attention. If it is plainly causal over its own keys, it has only rows."""

    rows: slice
    seen: tuple[Tensor, slice] | None = None  # blocks to gather, and the positions within them
    mask: Tensor | None = None  # [rows, keys]


class TorchKvCache:
    def __init__(
        self,
        heads: Heads,
        layers: Sequence[AttentionLayer],
        block_count: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._heads, self._layers = heads, layers
        self._norms = [
            [place_prologue(norm, device, dtype) for norm in (layer.query_norm, layer.key_norm)]
            for layer in layers
        ]
        self._sinks = [None if one.sinks is None else one.sinks.detach().to(device).float() for one in layers]
        shape = (len(layers), block_count, BLOCK_TOKENS, heads.kv_count, heads.size)
        self._values = torch.empty(shape, device=device, dtype=dtype)
        # A layer's table is [blocks, key heads, size] rows of BLOCK_TOKENS, and then a row of ones.
        self._ones_row = block_count * heads.kv_count * heads.size
        self._key_tables = self._values.new_empty(len(layers), self._ones_row + 1, BLOCK_TOKENS)
        self._key_tables[:, -1].fill_(1)
        keys = self._key_tables[:, :-1].unflatten(1, (block_count, heads.kv_count, heads.size))
        self._keys = keys.permute(0, 1, 4, 2, 3)  # in the shape of the values
        key_heads = np.arange(heads.query_count, dtype=np.int32) // (heads.query_count // heads.kv_count)
        self._key_heads = upload(key_heads[:, None], device)
        self._key_rows = upload(
            key_heads[:, None] * heads.size + np.arange(heads.size + 1, dtype=np.int32), device
        )

    def attention(
        self,
        spans: Sequence[Span],
        rotary: Tensor | None,
        adapted: AdaptedLayers = None,
        *,
        causal: bool = True,
    ) -> Attention:
        device = self._values.device
        if rotary is not None:
            cosines, sines = upload(rotary, device).to(self._values.dtype)[:, None].chunk(2, dim=2)
            cosines, signed_sines = torch.cat([cosines, cosines], dim=2), torch.cat([-sines, sines], dim=2)
        new_places = upload([place for span in spans for place in _new_places(span)], device).unbind(1)
        plans = {kind: _plan(spans, *kind, causal, device) for kind in set(map(_kind, self._layers))}

        def attend(layer: int, qkv: Tensor) -> Tensor:
            queries, keys, values = _split_heads(self._heads, qkv)
            query_norm, key_norm = self._norms[layer]
            if adapted and (own := adapted.get(layer)):
                query_norm, key_norm = _over_heads(own.query_norm, qkv), _over_heads(own.key_norm, qkv)
            both = torch.cat([apply_prologue(query_norm, queries), apply_prologue(key_norm, keys)], dim=1)
            if rotary is not None:
                both = both * cosines + both.roll(self._heads.size // 2, 2) * signed_sines
            if (scale := self._layers[layer].scale) is not None:
                both[:, : queries.shape[1]] *= scale * self._heads.size**0.5
            queries, keys = both.split([queries.shape[1], keys.shape[1]], dim=1)
            self._keys[layer][new_places], self._values[layer][new_places] = keys, values
            mixed = torch.empty_like(queries)
            chunks, groups = plans[_kind(self._layers[layer])]
            for rows, seen, mask in chunks:
                seen_keys, seen_values = self._gather(layer, *seen) if seen else (keys[rows], values[rows])
                mixed[rows] = _attend(queries[rows], seen_keys, seen_values, mask)
            for visits in groups:
                mixed.index_copy_(
                    0, visits.rows, self._read(layer, visits, both.index_select(0, visits.rows))
                )
            return mixed.flatten(1)

        return attend

    def _gather(self, layer: int, blocks: Tensor, seen: slice) -> list[Tensor]:
        return [
            half[layer].index_select(0, blocks).flatten(0, 1)[seen] for half in (self._keys, self._values)
        ]

    def _read(self, layer: int, visits: _Visits, vectors: Tensor) -> Tensor:
        """vectors: [readers, query heads + key heads, size]."""
        heads, soft_cap, sinks = self._heads, self._layers[layer].soft_cap, self._sinks[layer]
        queries, own_keys = (
            vectors[:, : heads.query_count] * heads.size**-0.5,
            vectors[:, heads.query_count :],
        )
        # A bag's float32 sum is rounded to the cache's type, which is too coarse for some models' large
        # scores. So the row of ones takes the score of the reader's own key off within the sum.
        own = (queries.unflatten(1, (heads.kv_count, -1)) * own_keys[:, :, None]).sum(3, True).flatten(1, 2)
        factors = torch.cat([queries, -own], dim=2).index_select(0, visits.readers)
        key_rows = self._key_rows.add(visits.blocks, alpha=heads.kv_count * heads.size)
        key_rows[:, :, -1].fill_(self._ones_row)
        scores = _weighted_sums(self._key_tables[layer], key_rows, factors).float() - factors[:, :, -1:]
        if soft_cap is not None:
            scores.div_(soft_cap).tanh_().mul_(soft_cap)
        scores.masked_fill_(visits.unseen, -torch.inf)  # [visits, query heads, BLOCK_TOKENS]
        peaks = visits.reduce(scores.amax(2), "max")
        totals = visits.reduce(scores.sub_(visits.spread(peaks)).exp_().sum(2), "sum")
        if sinks is not None:
            totals += (sinks - peaks).exp()
        shares = scores.div_(visits.spread(totals)).to(queries.dtype)
        value_rows = self._key_heads.add(visits.slots, alpha=heads.kv_count)
        parts = _weighted_sums(self._values[layer].flatten(0, 2), value_rows, shares)
        return visits.reduce(parts.flatten(1), "sum").view_as(queries)


def attend_all(heads: Heads, qkv: Tensor, tile_count: int) -> Tensor:
    """The queries that share a key head pass as more tokens of that head, so that no key is repeated."""
    queries, keys, values = (part.unflatten(0, (tile_count, -1)) for part in _split_heads(heads, qkv))
    folded = queries.unflatten(2, (heads.kv_count, -1)).transpose(1, 2).flatten(2, 3)
    mixed = functional.scaled_dot_product_attention(folded, keys.transpose(1, 2), values.transpose(1, 2))
    return torch.unflatten(mixed, 2, (queries.shape[1], -1)).transpose(1, 2).reshape(len(qkv), -1)


def _kind(layer: AttentionLayer) -> tuple[int | None, bool]:
    """Its window, and whether the fused attention can compute it."""
    return layer.window, layer.soft_cap is None and layer.sinks is None


def _plan(
    spans: Sequence[Span], window: int | None, can_fuse: bool, causal: bool, device: torch.device
) -> tuple[list[_Chunk], list[_Visits]]:
    chunks, readers = [], []
    is_small = device.type == "cpu" and len(spans) == 1 and spans[0].end <= FEW_KEYS
    for row, span in zip(accumulate((span.length for span in spans), initial=0), spans, strict=False):
        reach = window or span.end
        if can_fuse and (span.length > 1 or is_small):
            chunks.append(_plan_chunk(row, span, reach, causal, device))
        else:
            for own_row, end in enumerate(range(span.start + 1, span.end + 1), row):
                readers.append(_Reader(own_row, *_locate(span, end - reach, end if causal else span.end)))
    return chunks, [_plan_visits(group, device) for group in _divide(readers)]


def _locate(span: Span, first: int, end: int) -> tuple[Sequence[int], slice]:
    """The blocks that hold those positions of the sequence, and the same positions within them."""
    first_block, first = divmod(max(0, first), BLOCK_TOKENS)
    return span.blocks[first_block : blocks_for(end)], slice(first, end - first_block * BLOCK_TOKENS)


def _plan_chunk(row: int, span: Span, reach: int, causal: bool, device: torch.device) -> _Chunk:
    rows = slice(row, row + span.length)
    if causal and span.start == 0 and span.length <= reach:
        return _Chunk(rows)
    blocks, seen = _locate(span, span.start + 1 - reach, span.end)
    positions = torch.arange(seen.start, seen.stop, device=device)
    ages = positions[-span.length :, None] - positions
    return _Chunk(
        rows, (upload(blocks, device), seen), (ages >= 0) & (ages < reach) if causal else ages < reach
    )


def _divide(readers: Sequence[_Reader]) -> Iterator[Sequence[_Reader]]:
    first = visit_count = 0
    for end, reader in enumerate(readers, 1):
        visit_count += len(reader.blocks)
        if visit_count >= MAX_VISITS or end == len(readers):
            yield readers[first:end]
            first, visit_count = end, 0


def _plan_visits(group: Sequence[_Reader], device: torch.device) -> _Visits:
    facts = [(row, len(blocks), seen.start, seen.stop - 1) for row, blocks, seen in group]
    rows, counts, oldest, newest = np.array(facts).T
    firsts, readers = counts.cumsum() - counts, np.arange(len(group)).repeat(counts)
    numbers, blocks = np.arange(len(readers)), np.concatenate([one.blocks for one in group])[:, None, None]
    positions = ((numbers - firsts[readers]) * BLOCK_TOKENS)[:, None, None] + np.arange(BLOCK_TOKENS)
    seen = positions.clip(oldest[readers, None, None], newest[readers, None, None])
    slots = blocks * BLOCK_TOKENS + seen % BLOCK_TOKENS
    arrays = (
        rows,
        firsts,
        numbers,
        readers,
        blocks.astype(np.int32),
        seen != positions,
        slots.astype(np.int32),
    )
    return _Visits(*(upload(np.ascontiguousarray(array), device) for array in arrays))


def _new_places(span: Span) -> list[tuple[int, int]]:
    places = (divmod(position, BLOCK_TOKENS) for position in range(span.start, span.end))
    return [(span.blocks[block], slot) for block, slot in places]


def _weighted_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """[visits, heads, n] rows of the table, and their weights -> [visits, heads, the table's width]."""
    sums = functional.embedding_bag(
        rows.flatten(0, 1), table, mode="sum", per_sample_weights=weights.flatten(0, 1)
    )
    return sums.view(*rows.shape[:2], -1)


def _over_heads(norm: RmsNorm | None, like: Tensor) -> Prologue:
    return None if norm is None else RmsNorm(norm.weight.to(like).unsqueeze(-2), norm.epsilon)


def _split_heads(heads: Heads, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    counts = [heads.query_count, heads.kv_count, heads.kv_count]
    queries, keys, values = qkv.unflatten(1, (-1, heads.size)).split(counts, dim=1)
    return queries, keys, values  # each [rows, heads, size]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Each is [tokens, heads, size], and so is the result. Without a mask, it is causal.

    Key heads pass as a batch, each expanded over its queries: not every backend takes `enable_gqa`.
    """
    grouped = queries.unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
    keys, values = (
        one.transpose(0, 1)[:, None].expand(-1, grouped.shape[1], -1, -1) for one in (keys, values)
    )
    with sdpa_kernel(_BACKENDS):
        mixed = functional.scaled_dot_product_attention(grouped, keys, values, mask, is_causal=mask is None)
    return mixed.permute(2, 0, 1, 3).flatten(1, 2)
