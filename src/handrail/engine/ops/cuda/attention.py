"""The kernels of paged attention. A layer of the cache is [blocks, key heads, BLOCK_TOKENS, size].

A tile is four integers: its first row, its number of rows, the position of the first in its sequence, and
where that sequence's blocks begin in `tables`. One program takes a tile and a key head. Its `lines` are the
tile's rows times the query heads that share the key head, so a key is read once for all of them.
"""

import triton
import triton.language as tl

from handrail.engine.blocks import BLOCK_TOKENS

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_LOG2_E = tl.constexpr(1.4426950408889634)  # scores are in powers of two, which the hardware raises
_LOWEST = tl.constexpr(-1e30)  # finite, so that a line which has seen no key yet subtracts no infinities


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor,
    query_norm: tl.tensor,
    query_epsilon: tl.tensor,
    key_norm: tl.tensor,
    key_epsilon: tl.tensor,
    norm_stride: tl.tensor,  # 0 unless each row has its own weights
    kv_count: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_group: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    """One program for a row and a key head. A row that only pads the batch has the slot -1."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row).to(tl.int64)
    if slot < 0:
        return
    source = qkv + row * (group + 2) * kv_count * size
    own, target = head * group * size, queries + row * group * kv_count * size
    _rotate(
        source + own, target + own, rotary, row, query_norm, norm_stride, query_epsilon,
        group, size, padded_group, padded_size,
    )  # fmt: skip
    source += (group * kv_count + head) * size
    place = ((slot // _BLOCK * kv_count + head) * _BLOCK + slot % _BLOCK) * size
    _rotate(source, keys + place, rotary, row, key_norm, norm_stride, key_epsilon, 1, size, 1, padded_size)
    columns = tl.arange(0, padded_size)
    value = tl.load(source + kv_count * size + columns, columns < size)
    tl.store(values + place + columns, value, columns < size)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    rotary: tl.tensor,
    row: tl.tensor,
    norm: tl.tensor,
    norm_stride: tl.tensor,
    epsilon: tl.tensor,
    count: tl.constexpr,
    size: tl.constexpr,
    padded_count: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    half: tl.constexpr = size // 2
    heads, columns = tl.arange(0, padded_count)[:, None], tl.arange(0, padded_size // 2)[None, :]
    places, inside = heads * size + columns, (heads < count) & (columns < half)
    first = tl.load(source + places, inside, other=0).to(tl.float32)
    second = tl.load(source + half + places, inside, other=0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / size + epsilon)[:, None]
        weights = norm + row * norm_stride
        first *= factor * tl.load(weights + columns, columns < half, other=0).to(tl.float32)
        second *= factor * tl.load(weights + half + columns, columns < half, other=0).to(tl.float32)
    if rotary is not None:
        cosines = tl.load(rotary + row * size + columns, columns < half, other=0)
        sines = tl.load(rotary + row * size + half + columns, columns < half, other=0)
        first, second = first * cosines - second * sines, second * cosines + first * sines
    tl.store(target + places, first, inside)
    tl.store(target + half + places, second, inside)


@triton.jit(do_not_specialize=["window"])
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,  # with `totals`: float32 [tiles, key heads, lines, splits, size], for `merge_splits`
    totals: tl.tensor,  # None, or float32 [tiles, key heads, lines, splits, 2]: the peak score and the sum
    window: tl.tensor,
    soft_cap: tl.tensor,
    sinks: tl.tensor,
    scale: tl.constexpr,
    kv_count: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    line_count: tl.constexpr,
    key_count: tl.constexpr,  # in one turn of the loop
    causal: tl.constexpr,
) -> None:
    """The grid's last axis splits the keys, so that a few rows still fill the card."""
    head, tile, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_row, row_count = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    start, table = tl.load(tiles + 4 * tile + 2), tables + tl.load(tiles + 4 * tile + 3)
    if row_count == 0:
        return
    lines, columns = tl.arange(0, line_count), tl.arange(0, padded_size)[None, :]
    tokens, heads = lines // group, head * group + lines % group
    inside = (tokens < row_count)[:, None] & (columns < size)
    places = (((first_row + tokens).to(tl.int64) * kv_count * group + heads) * size)[:, None] + columns
    query = tl.load(queries + places, inside, other=0)
    positions, end = (start + tokens)[:, None], start + row_count if causal else tl.load(table - 1)

    oldest = 0 if window is None else tl.maximum(start + 1 - window, 0) // key_count * key_count
    share = tl.cdiv(end - oldest, splits * key_count) * key_count
    peak = tl.full([line_count], _LOWEST, tl.float32)
    total = tl.zeros([line_count], tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + heads) * _LOG2_E, peak)
        total += tl.where(split == 0, 1.0, 0.0)
    mixed = tl.zeros([line_count, padded_size], tl.float32)
    for first_key in range(oldest + split * share, tl.minimum(oldest + (split + 1) * share, end), key_count):
        seen = first_key + tl.arange(0, key_count)
        blocks = tl.load(table + seen // _BLOCK, seen < end, other=0).to(tl.int64)
        cached = (((blocks * kv_count + head) * _BLOCK + seen % _BLOCK) * size)[:, None] + columns
        # Past a sequence's end a block may hold another's NaN, which a weight of zero would not hide.
        is_written = (seen < end)[:, None] & (columns < size)
        key = tl.load(keys + cached, is_written, other=0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if soft_cap is None:
            scores *= scale * _LOG2_E
        else:
            scores = (2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1) * (soft_cap * _LOG2_E)
        is_seen = seen[None, :] <= (positions if causal else tl.maximum(positions, end - 1))
        if window is not None:
            is_seen &= seen[None, :] > positions - window
        scores = tl.where(is_seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        value = tl.load(values + cached, is_written, other=0)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")

    if totals is None:
        tl.store(out + places, mixed / tl.where(tokens < row_count, total, 1)[:, None], inside)
    else:
        parts = ((tile * kv_count + head) * line_count + lines) * splits + split
        tl.store(out + parts[:, None] * size + columns, mixed, inside)
        tl.store(totals + 2 * parts, peak, tokens < row_count)
        tl.store(totals + 2 * parts + 1, total, tokens < row_count)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    partial: tl.tensor,
    totals: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    kv_count: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    line_count: tl.constexpr,
    max_splits: tl.constexpr,
) -> None:
    """One program for a query head and a tile."""
    head, tile = tl.program_id(0), tl.program_id(1)
    first_row, row_count = tl.load(tiles + 4 * tile).to(tl.int64), tl.load(tiles + 4 * tile + 1)
    each, columns = tl.arange(0, max_splits), tl.arange(0, padded_size)
    inside = (each < splits)[:, None] & (columns < size)[None, :]
    for token in range(row_count):
        line = (tile * kv_count + head // group) * line_count + token * group + head % group
        parts = line * splits + each
        peaks = tl.load(totals + 2 * parts, each < splits, other=_LOWEST)
        sums = tl.load(totals + 2 * parts + 1, each < splits, other=0)
        mixed = tl.load(partial + parts[:, None] * size + columns[None, :], inside, other=0)
        weights = tl.exp2(peaks - tl.max(peaks))
        merged = tl.sum(mixed * weights[:, None], 0) / tl.sum(sums * weights)
        tl.store(
            out + ((first_row + token) * kv_count * group + head) * size + columns, merged, columns < size
        )
