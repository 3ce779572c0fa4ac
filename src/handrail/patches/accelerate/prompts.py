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
from handrail.patches.accelerate.mirror import Mirror
from handrail.patches.accelerate.reasons import UnfitError
from handrail.patches.accelerate.rehearsal import Script

_MISMATCH = "the pixels do not fit the prompt's image tokens"


class _Picture(NamedTuple):
    tiles: Tensor  # [tiles, 3, side, side]
    layout: Tensor


def build_prompts(
    script: Script, mirror: Mirror, config: Any, adapters: list[Adapter | None], scope: str | None
) -> list[Prompt]:
    rows, encoder = _unpadded_rows(script), mirror.engine.network.encoder
    for tokens in rows:
        try:
            mirror.engine.check(tokens)
        except HandrailError:
            raise UnfitError("a prompt is empty, longer than the context or outside the vocabulary") from None
    _check_room(script, mirror, rows)
    repeats = script.config.num_return_sequences
    # One for each input, as those of a batch with no scope may be different keys'.
    salts = [salt_for(scope).encode() for _ in rows[::repeats]]
    if encoder is None:
        return [Prompt(tokens, (), adapters[row], salts[row // repeats]) for row, tokens in enumerate(rows)]
    pictures = deque(_read_pictures(script.pictures, encoder, config, mirror.dtype))
    if script.pictures and not pictures:
        raise UnfitError(_MISMATCH)
    if len(set(adapters)) > 1 and any(adapter and adapter.changes_vision for adapter in adapters):
        raise UnfitError("adapter_names mixes adapters that change the vision tower")
    prompts = []
    for first, salt in zip(range(0, len(rows), repeats), salts, strict=True):
        own = _take(pictures, rows[first].count(encoder.placeholder))
        visuals = tuple(_find_visual(picture, adapters[first], salt, mirror) for picture in own)
        prompts += [Prompt(rows[row], visuals, adapters[row], salt) for row in range(first, first + repeats)]
    if pictures:
        raise UnfitError(_MISMATCH)
    return prompts


def _unpadded_rows(script: Script) -> list[list[int]]:
    tokens, mask = script.tokens, script.mask
    if tokens.dim() != 2 or not len(tokens) or tokens.dtype not in (torch.int32, torch.int64):
        raise UnfitError("input_ids is not a batch of token ids")
    rows: list[list[int]] = tokens.tolist()
    if mask is None:
        return rows
    if mask.shape != tokens.shape:
        raise UnfitError("attention_mask does not have the shape of input_ids")
    for tokens_of_row, flags in zip(rows, mask.tolist(), strict=True):
        padding = flags.count(0)
        if flags[padding:].count(1) != len(flags) - padding:
            raise UnfitError("attention_mask hides more than padding on the left")
        del tokens_of_row[:padding]
    return rows


def _check_room(script: Script, mirror: Mirror, rows: list[list[int]]) -> None:
    """Rows advance together, so they would evict each other at every token."""
    if len(rows) > mirror.capacity.running_sequences:
        raise UnfitError(f"the batch has more than {mirror.capacity.running_sequences} rows")
    new_tokens = max(script.config.max_length, script.criteria.max_length) - script.tokens.shape[1]
    if sum(blocks_for(len(tokens) + new_tokens) for tokens in rows) > mirror.capacity.block_count:
        room = f"{mirror.capacity.sequence_tokens:,} tokens"
        raise UnfitError(f"the batch may grow beyond the {room} that --cache-memory holds")


def _read_pictures(
    given: dict[str, Any], encoder: TileEncoder, config: Any, dtype: torch.dtype
) -> Iterator[_Picture]:
    """In the order in which their embeddings fill the batch's placeholders."""
    if not given:
        return
    pixels, side = given.get("pixel_values"), encoder.tile_pixels
    if not (
        isinstance(pixels, Tensor) and pixels.is_floating_point() and pixels.shape[-3:] == (3, side, side)
    ):
        raise UnfitError(f"pixel_values does not hold square tiles of {side} pixels")
    pixels = pixels.detach().to(dtype)
    match config.model_type, pixels.dim(), sorted(given.keys() - {"pixel_values"}):
        case "smolvlm" | "idefics3", 5, [] | ["pixel_attention_mask"]:
            tiles = _real_tiles(pixels, given.get("pixel_attention_mask"))
            yield from (_Picture(tile[None], encoder.layout(1, side, side)) for tile in tiles)
        case "llava", 4, []:
            yield from (_Picture(tile[None], encoder.layout(1, side, side)) for tile in pixels)
        case "llava_next", 4 | 5, ["image_sizes"]:
            yield from _grids(pixels, torch.as_tensor(given["image_sizes"]).tolist(), encoder, config)
        case _:
            raise UnfitError("the engine does not know this arrangement of pixels")


def _real_tiles(pixels: Tensor, masks: Tensor | None) -> Iterator[Tensor]:
    """A tile of zeros only pads the batch."""
    if masks is not None and masks.shape != pixels[:, :, 0].shape:
        raise UnfitError("pixel_attention_mask does not have the shape of pixel_values")
    for index, tile in enumerate(pixels.flatten(0, 1)):
        if tile.any():
            if masks is not None and not masks.flatten(0, 1)[index].gt(0).all():
                raise UnfitError("pixel_attention_mask hides a part of a tile")
            yield tile


def _grids(pixels: Tensor, sizes: list[list[int]], encoder: TileEncoder, config: Any) -> Iterator[_Picture]:
    from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

    counts = [
        image_size_to_num_patches(size, config.image_grid_pinpoints, encoder.tile_pixels) for size in sizes
    ]
    if pixels.dim() == 4:
        groups = list(pixels.split(counts)) if sum(counts) == len(pixels) else []
    else:
        groups = [padded[:count] for padded, count in zip(pixels, counts, strict=False)]
    if list(map(len, groups)) != counts:
        raise UnfitError("image_sizes does not fit pixel_values")
    for tiles, (height, width) in zip(groups, sizes, strict=True):
        yield _Picture(tiles, encoder.layout(len(tiles), height, width))


def _take(pictures: deque[_Picture], placeholders: int) -> Iterator[_Picture]:
    while placeholders > 0 and pictures:
        placeholders -= len(pictures[0].layout)
        yield pictures.popleft()
    if placeholders:
        raise UnfitError(_MISMATCH)


def _find_visual(picture: _Picture, adapter: Adapter | None, salt: bytes, mirror: Mirror) -> Visual:
    digest = sha256(adapter.digest if adapter and adapter.changes_vision else bytes(32))
    digest.update(sha256(salt).digest())
    digest.update(len(picture.tiles).to_bytes(8, "little"))
    for tensor in picture:
        digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
    return mirror.seen.find_or_make(digest.digest(), partial(_copy, digest.digest(), picture))


def _copy(digest: bytes, picture: _Picture) -> Visual:
    return Visual(digest, picture.tiles.clone(), picture.layout)
