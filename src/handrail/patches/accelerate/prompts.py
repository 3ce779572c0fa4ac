"""From a padded batch and its pixels to the engine's prompts. They share no memory with the caller's."""

from dataclasses import replace

import torch

from handrail.core.access import salt_for
from handrail.core.errors import HandrailError
from handrail.engine.blocks import blocks_for
from handrail.engine.engine import Prompt
from handrail.engine.models.projection import Adapter
from handrail.patches.accelerate.dry_run import PreparedCall
from handrail.patches.accelerate.fallback import FallbackError
from handrail.patches.accelerate.packed_model import PackedModel
from handrail.patches.accelerate.pictures import CallPictures


def build_prompts(
    prepared: PreparedCall,
    packed: PackedModel,
    adapters: list[Adapter | None],
    scope: str | None,
) -> list[Prompt]:
    rows = _unpadded_rows(prepared)
    for tokens in rows:
        try:
            packed.engine.check(tokens)
        except HandrailError:
            raise FallbackError(
                "a prompt is empty, longer than the context or outside the vocabulary"
            ) from None
    if packed.engine.network.decoder.counts_padding and min(map(len, rows)) < prepared.tokens.shape[1]:
        raise FallbackError("the model counts padding towards its positions")
    _check_room(prepared, packed, rows)
    repeats = prepared.config.num_return_sequences
    # One for each input, as those of a batch with no scope may be different keys'.
    salts = [salt_for(scope).encode() for _ in rows[::repeats]]
    if packed.engine.network.encoder is None:
        return [Prompt(tokens, (), adapters[row], salts[row // repeats]) for row, tokens in enumerate(rows)]
    if len(set(adapters)) > 1 and any(adapter and adapter.changes_vision for adapter in adapters):
        raise FallbackError("adapter_names mixes adapters that change the vision tower")
    try:
        pictures = CallPictures(prepared, packed, rows[::repeats])
        firsts = [pictures.take(row, adapters[row * repeats], salt) for row, salt in enumerate(salts)]
    except HandrailError as error:
        raise FallbackError(error.clause) from None
    return [replace(firsts[row // repeats], adapter=adapter) for row, adapter in enumerate(adapters)]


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
