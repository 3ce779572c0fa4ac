"""From a padded batch and its pixels to the engine's prompts. They share no memory with the caller's."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import torch
from torch import Tensor

from handrail.core.access import salt_for
from handrail.core.errors import HandrailError
from handrail.engine.blocks import blocks_for
from handrail.engine.engine import Prompt
from handrail.engine.models import TileEncoder
from handrail.engine.models.projection import Adapter
from handrail.engine.visual import Visual
from handrail.patches.accelerate.dry_run import PreparedCall
from handrail.patches.accelerate.fallback import FallbackError
from handrail.patches.accelerate.packed_model import PackedModel

_MISMATCH = "the pixels do not fit the prompt's image tokens"


class _TiledImage(NamedTuple):
    tiles: Tensor  # [tiles, 3, side, side]
    layout: Tensor


def build_prompts(
    prepared: PreparedCall,
    packed: PackedModel,
    config: Any,
    adapters: list[Adapter | None],
    scope: str | None,
) -> list[Prompt]:
    rows, encoder = _unpadded_rows(prepared), packed.engine.network.encoder
    for tokens in rows:
        try:
            packed.engine.check(tokens)
        except HandrailError:
            raise FallbackError(
                "a prompt is empty, longer than the context or outside the vocabulary"
            ) from None
    _check_room(prepared, packed, rows)
    repeats = prepared.config.num_return_sequences
    # One for each input, as those of a batch with no scope may be different keys'.
    salts = [salt_for(scope).encode() for _ in rows[::repeats]]
    if encoder is None:
        if prepared.pictures:
            raise FallbackError("the engine does not take this model's pictures")
        return [Prompt(tokens, (), adapters[row], salts[row // repeats]) for row, tokens in enumerate(rows)]
    pictures = deque(_read_pictures(prepared.pictures, encoder, config, packed.dtype))
    if prepared.pictures and not pictures:
        raise FallbackError(_MISMATCH)
    if len(set(adapters)) > 1 and any(adapter and adapter.changes_vision for adapter in adapters):
        raise FallbackError("adapter_names mixes adapters that change the vision tower")
    prompts = []
    for first, salt in zip(range(0, len(rows), repeats), salts, strict=True):
        own = _take(pictures, rows[first].count(encoder.placeholder))
        visuals = tuple(_find_visual(picture, adapters[first], salt, packed) for picture in own)
        prompts += [Prompt(rows[row], visuals, adapters[row], salt) for row in range(first, first + repeats)]
    if pictures:
        raise FallbackError(_MISMATCH)
    return prompts


def _unpadded_rows(prepared: PreparedCall) -> list[list[int]]:
    tokens, mask = prepared.tokens, prepared.mask
    if tokens.dim() != 2 or not len(tokens) or tokens.dtype not in (torch.int32, torch.int64):
        raise FallbackError("input_ids is not a batch of token ids")
    rows: list[list[int]] = tokens.tolist()
    if mask is None:
        return rows
    if mask.shape != tokens.shape:
        raise FallbackError("attention_mask does not have the shape of input_ids")
    for tokens_of_row, flags in zip(rows, mask.tolist(), strict=True):
        padding = flags.count(0)
        if flags[padding:].count(1) != len(flags) - padding:
            raise FallbackError("attention_mask hides more than padding on the left")
        del tokens_of_row[:padding]
    return rows


def _check_room(prepared: PreparedCall, packed: PackedModel, rows: list[list[int]]) -> None:
    """Rows advance together, so they would evict each other at every token."""
    if len(rows) > packed.capacity.running_sequences:
        raise FallbackError(f"the batch has more than {packed.capacity.running_sequences} rows")
    new_tokens = max(prepared.config.max_length, prepared.criteria.max_length) - prepared.tokens.shape[1]
    network = packed.engine.network
    # There a table of positions ends, or a model's own code changes its rotary embeddings for all rows.
    if network.why_not_fused and max(map(len, rows)) + new_tokens > network.decoder.context_tokens:
        raise FallbackError("a row may grow beyond the model's context")
    # transformers turns to LongRoPE's other angles for all rows at once, and most models keep the old keys.
    short = network.decoder.short_tokens
    if short and min(map(len, rows)) <= short < prepared.tokens.shape[1] + new_tokens:
        raise FallbackError(f"the model's rotary embeddings change after {short:,} tokens")
    if sum(blocks_for(len(tokens) + new_tokens) for tokens in rows) > packed.capacity.block_count:
        room = f"{packed.capacity.sequence_tokens:,} tokens"
        raise FallbackError(f"the batch may grow beyond the {room} that --cache-memory holds")


def _read_pictures(
    given: dict[str, Any], encoder: TileEncoder, config: Any, dtype: torch.dtype
) -> Iterator[_TiledImage]:
    """In the order in which their embeddings fill the batch's placeholders."""
    if not given:
        return
    pixels, side = given.get("pixel_values"), encoder.tile_pixels
    if not (
        isinstance(pixels, Tensor) and pixels.is_floating_point() and pixels.shape[-3:] == (3, side, side)
    ):
        raise FallbackError(f"pixel_values does not hold square tiles of {side} pixels")
    pixels = pixels.detach().to(dtype)
    match config.model_type, pixels.dim(), sorted(given.keys() - {"pixel_values"}):
        case "smolvlm" | "idefics3", 5, [] | ["pixel_attention_mask"]:
            tiles = _real_tiles(pixels, given.get("pixel_attention_mask"))
            yield from (_TiledImage(tile[None], encoder.layout(1, side, side)) for tile in tiles)
        case "llava", 4, []:
            yield from (_TiledImage(tile[None], encoder.layout(1, side, side)) for tile in pixels)
        case "llava_next", 4 | 5, ["image_sizes"]:
            yield from _grids(pixels, torch.as_tensor(given["image_sizes"]).tolist(), encoder, config)
        case _:
            raise FallbackError("the engine does not know this arrangement of pixels")


def _real_tiles(pixels: Tensor, masks: Tensor | None) -> Iterator[Tensor]:
    """A tile of zeros only pads the batch."""
    if masks is not None and masks.shape != pixels[:, :, 0].shape:
        raise FallbackError("pixel_attention_mask does not have the shape of pixel_values")
    for index, tile in enumerate(pixels.flatten(0, 1)):
        if tile.any():
            if masks is not None and not masks.flatten(0, 1)[index].gt(0).all():
                raise FallbackError("pixel_attention_mask hides a part of a tile")
            yield tile


def _grids(
    pixels: Tensor, sizes: list[list[int]], encoder: TileEncoder, config: Any
) -> Iterator[_TiledImage]:
    from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

    counts = [
        image_size_to_num_patches(size, config.image_grid_pinpoints, encoder.tile_pixels) for size in sizes
    ]
    if pixels.dim() == 4:
        groups = list(pixels.split(counts)) if sum(counts) == len(pixels) else []
    else:
        groups = [padded[:count] for padded, count in zip(pixels, counts, strict=False)]
    if list(map(len, groups)) != counts:
        raise FallbackError("image_sizes does not fit pixel_values")
    for tiles, (height, width) in zip(groups, sizes, strict=True):
        yield _TiledImage(tiles, encoder.layout(len(tiles), height, width))


def _take(pictures: deque[_TiledImage], placeholders: int) -> Iterator[_TiledImage]:
    while placeholders > 0 and pictures:
        placeholders -= len(pictures[0].layout)
        yield pictures.popleft()
    if placeholders:
        raise FallbackError(_MISMATCH)


def _find_visual(picture: _TiledImage, adapter: Adapter | None, salt: bytes, packed: PackedModel) -> Visual:
    digest = sha256(adapter.digest if adapter and adapter.changes_vision else bytes(32))
    digest.update(sha256(salt).digest())
    digest.update(len(picture.tiles).to_bytes(8, "little"))
    for tensor in picture:
        digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
    return packed.vision_cache.find_or_make(digest.digest(), partial(_copy, digest.digest(), picture))


def _copy(digest: bytes, picture: _TiledImage) -> Visual:
    return Visual(digest, picture.tiles.clone(), picture.layout)
