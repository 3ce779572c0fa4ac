"""The step loop: plan, compute, sample. One thread uses an engine, and decides when a sequence ends."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.engine.blocks import BLOCK_TOKENS, Span, blocks_for
from handrail.engine.models import Network
from handrail.engine.ops.interface import Ops
from handrail.engine.scheduler import RUNNING_SEQUENCES, Capacity, Scheduler, Sequence

CACHE_BYTES = 2 * 2**30


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    tiles: tuple[Tensor, ...] = ()  # normalised pixels, each for one run of placeholder tokens


class Chooser(Protocol):
    def choose(self, logits: Tensor, history: list[int]) -> int: ...


@dataclass(slots=True)
class _Work:
    sampler: Chooser
    # Pixels until encoded, then embeddings. These are kept, so preemption never repeats the vision tower.
    tiles: list[Tensor] = field(default_factory=list)


class Engine:
    def __init__(self, network: Network, ops: Ops, capacity: Capacity | None = None) -> None:
        decoder = network.decoder
        capacity = capacity or _default_capacity(network)
        self.network = network
        self.context_tokens = min(decoder.context_tokens, capacity.sequence_tokens)
        self._cache = ops.kv_cache(decoder.heads, decoder.attention_layers, capacity.block_count)
        self._scheduler = Scheduler(capacity)
        self._work: dict[Sequence, _Work] = {}

    def add(self, prompt: Prompt, sampler: Chooser) -> Sequence:
        """A prompt that would fail a step is refused here, so that it fails alone."""
        if not prompt.tokens:
            raise HandrailError("The prompt is empty.")
        check_length(len(prompt.tokens), self.context_tokens)
        if min(prompt.tokens) < 0 or max(prompt.tokens) >= self.network.decoder.vocabulary_size:
            raise HandrailError("The prompt has a token that is outside the model's vocabulary.")
        sequence = Sequence(list(prompt.tokens), self._locate_tiles(prompt))
        self._work[sequence] = _Work(sampler, list(prompt.tiles))
        self._scheduler.add(sequence)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        """Due at the latest when the sequence has `context_tokens` tokens."""
        del self._work[sequence]
        self._scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Returns the sequences that gained a token."""
        plan = self._scheduler.plan()
        if (owner := plan.tile_owner) is not None:
            assert self.network.encoder is not None
            tiles = self._work[owner].tiles
            tiles[owner.encoded - 1] = self.network.encoder(tiles[owner.encoded - 1])
        if not plan.spans:
            return []
        hidden = self._forward(plan.spans)
        ends = zip(plan.spans, accumulate(span.length for span in plan.spans.values()), strict=True)
        last_rows = {sequence: end - 1 for sequence, end in ends if sequence.computed == len(sequence.tokens)}
        if last_rows:
            logits = self.network.decoder.logits(hidden[torch.tensor(list(last_rows.values()))])
            for sequence, row in zip(last_rows, logits, strict=True):
                sequence.tokens.append(self._work[sequence].sampler.choose(row, sequence.tokens))
        return list(last_rows)

    def _forward(self, spans: dict[Sequence, Span]) -> Tensor:
        decoder = self.network.decoder
        tokens = [
            token for sequence, span in spans.items() for token in sequence.tokens[span.start : span.end]
        ]
        positions = [position for span in spans.values() for position in range(span.start, span.end)]
        hidden = decoder.embed(tokens)
        first_row = 0
        for sequence, span in spans.items():
            for start, tile in zip(
                sequence.tile_starts[: sequence.encoded], self._work[sequence].tiles, strict=False
            ):
                first, end = max(start, span.start), min(start + tile.shape[0], span.end)
                if first < end:
                    offset = first_row - span.start
                    hidden[first + offset : end + offset] = tile[first - start : end - start]
            first_row += span.length
        return decoder(hidden, self._cache.attention(list(spans.values()), decoder.rotary(positions)))

    def _locate_tiles(self, prompt: Prompt) -> tuple[int, ...]:
        encoder = self.network.encoder
        if encoder is None:
            if prompt.tiles:
                raise HandrailError("This model reads text only.")
            return ()
        if any(tile.shape != (3, encoder.tile_pixels, encoder.tile_pixels) for tile in prompt.tiles):
            raise HandrailError(
                f"The model takes square tiles of {encoder.tile_pixels} pixels; these are not."
            )
        places = [position for position, token in enumerate(prompt.tokens) if token == encoder.placeholder]
        starts = places[:: encoder.tile_tokens]
        runs = [position for start in starts for position in range(start, start + encoder.tile_tokens)]
        if len(starts) != len(prompt.tiles) or places != runs:
            raise HandrailError("The prompt's image placeholders do not match its images.")
        return tuple(starts)


def check_length(prompt_tokens: int, context_tokens: int) -> None:
    if prompt_tokens >= context_tokens:
        raise HandrailError(
            f"The prompt has {prompt_tokens} tokens, which leaves no room in the context of {context_tokens}."
        )


def _default_capacity(network: Network) -> Capacity:
    decoder = network.decoder
    token_bytes = (
        len(decoder.layers) * 2 * decoder.heads.kv_count * decoder.heads.size * torch.float32.itemsize
    )
    most_needed = blocks_for(decoder.context_tokens) * RUNNING_SEQUENCES
    return Capacity(min(CACHE_BYTES // (token_bytes * BLOCK_TOKENS), most_needed))
