"""The step loop: plan, compute, sample. One thread uses an engine, and decides when a sequence ends."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Protocol

import torch
from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.engine.blocks import BLOCK_TOKENS, Span, blocks_for
from handrail.engine.models import Network
from handrail.engine.models.projection import AdaptedRows, Adapter, all_rows
from handrail.engine.scheduler import RUNNING_SEQUENCES, Scheduler, SchedulerCapacity
from handrail.engine.sequence import PlaceholderRange, Sequence
from handrail.engine.speculation import DraftCounts, Drafting, Speculator
from handrail.engine.visual import Visual, encode_tiles

CACHE_BYTES = 2 * 2**30
DEFAULT_DRAFTING = Drafting()


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    visuals: tuple[Visual, ...] = ()  # their embeddings replace those of the placeholder tokens, in order
    adapter: Adapter | None = None
    salt: bytes = b""  # only prompts with equal salts share cached blocks


class TooLongError(HandrailError):
    """A prompt does not fit in the context."""


class TokenChooser(Protocol):
    def choose(self, logits: Tensor, history: list[int]) -> int | None:
        """logits: float32 [vocabulary], on the CPU.

        None pauses the sequence until a token is appended to it. The same logits may come again meanwhile.
        """


Scorer = Callable[[Tensor], None]  # is given the logits of a prompt's rows in order, all but the last


@dataclass(slots=True)
class _SequenceState:
    prompt: Prompt
    places: list[list[int]]  # for each visual, the positions that it fills
    chooser: TokenChooser
    scorer: Scorer | None
    scored: int = 0
    logits: list[Tensor] = field(default_factory=list)  # after its last token and after each draft


class Engine:
    def __init__(
        self,
        network: Network,
        capacity: SchedulerCapacity | None = None,
        drafting: Drafting = DEFAULT_DRAFTING,
    ) -> None:
        decoder = network.decoder
        capacity = capacity or capacity_within(CACHE_BYTES, network, drafting)
        self.network = network
        self.context_tokens = min(decoder.context_tokens, capacity.sequence_tokens)
        self._cache = network.ops.kv_cache(decoder.heads, decoder.attention_layers, capacity.block_count)
        self._scheduler = Scheduler(capacity)
        self._speculator = Speculator(drafting, network, self._scheduler, self.context_tokens)
        self._states: dict[Sequence, _SequenceState] = {}
        self.drafts = DraftCounts()

    @property
    def free_blocks(self) -> int:
        return self._scheduler.pool.free_count

    @property
    def waiting_sequences(self) -> int:
        return self._scheduler.waiting_count

    def check(self, tokens: list[int], adapter: Adapter | None = None) -> None:
        """Any thread may call this."""
        if not tokens:
            raise HandrailError("The prompt is empty.")
        check_length(len(tokens), self.context_tokens)
        if min(tokens) < 0 or max(tokens) >= self.network.decoder.count_vocabulary(adapter):
            raise HandrailError("The prompt has a token that is outside the model's vocabulary.")

    def add(self, prompt: Prompt, chooser: TokenChooser, scorer: Scorer | None = None) -> Sequence:
        """A prompt that would fail a step is refused here, so that it fails alone."""
        self.check(prompt.tokens, prompt.adapter)
        places = self._locate_visuals(prompt)
        placeholders = (
            PlaceholderRange(one, at[0], at[-1] + 1) for one, at in zip(prompt.visuals, places, strict=True)
        )
        scope = (prompt.adapter.digest if prompt.adapter else bytes(32)) + prompt.salt
        sequence = Sequence(list(prompt.tokens), tuple(placeholders), scope, may_skip=scorer is None)
        self._states[sequence] = _SequenceState(prompt, places, chooser, scorer)
        self._scheduler.add(sequence)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        """Due at the latest when the sequence has `context_tokens` tokens."""
        del self._states[sequence]
        self._scheduler.remove(sequence)

    def clear_prefix_cache(self) -> None:
        self._scheduler.pool.forget()

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Returns the sequences whose choosers were asked. If it raises, remove every sequence."""
        if accepted := self._scheduler.accept_drafts():
            self.drafts.accepted += len(accepted)
            return self._choose(accepted)
        plan = self._scheduler.plan()
        try:
            advanced = self._choose(self._compute(self._speculator.extend(plan.spans))) if plan.spans else []
            if plan.tile_owner is not None:
                self._encode_tiles(plan.tile_owner)
        except BaseException:
            self.clear_prefix_cache()  # the plan has published blocks that were never filled
            raise
        return advanced

    def _choose(self, sequences: list[Sequence]) -> list[Sequence]:
        for sequence in sequences:
            state = self._states[sequence]
            token = state.chooser.choose(state.logits[-1 - len(sequence.drafts)], sequence.tokens)
            if token is not None:
                sequence.tokens.append(token)
        return sequences

    def _encode_tiles(self, sequence: Sequence) -> None:
        prompt, encoder = self._states[sequence].prompt, self.network.encoder
        assert encoder is not None
        encode_tiles(prompt.visuals, encoder, prompt.adapter, self._scheduler.capacity.step_tokens)

    def _compute(self, spans: dict[Sequence, Span]) -> list[Sequence]:
        """Returns the sequences that now have logits."""
        decoder = self.network.decoder
        # Rows with the same adapter go together, so that its matrices are read once.
        spans = {
            one: spans[one] for one in sorted(spans, key=lambda one: id(self._states[one].prompt.adapter))
        }
        lengths = {sequence: span.length for sequence, span in spans.items()}
        positions = [position for span in spans.values() for position in range(span.start, span.end)]
        adapted = self._adapted(lengths)
        head_norms = decoder.adapt_attention(adapted, len(positions))
        attend = self._cache.attention(list(spans.values()), decoder.rotary(positions), head_norms)
        counts = {sequence: self._count_wanted_rows(sequence, span) for sequence, span in spans.items()}
        ends = zip(accumulate(lengths.values()), counts.values(), strict=True)
        rows = [row for end, count in ends for row in range(end - count, end)]
        hidden = decoder.some_rows(self._embed(spans, adapted), attend, adapted, rows)
        last_rows: dict[Sequence, range] = {}
        for (sequence, span), end in zip(spans.items(), accumulate(counts.values()), strict=True):
            if self._states[sequence].scorer is not None:
                self._score(self._states[sequence], span, hidden[end - span.length : end])
            if span.end >= len(sequence.tokens):
                last_rows[sequence] = range(end - 1 - len(sequence.drafts), end)
        if last_rows:
            self._keep_logits(hidden, last_rows)
        return list(last_rows)

    def _keep_logits(self, hidden: Tensor, last_rows: dict[Sequence, range]) -> None:
        rows = [row for own in last_rows.values() for row in own]
        adapted = self._adapted({sequence: len(own) for sequence, own in last_rows.items()})
        wanted = hidden if len(rows) == len(hidden) else hidden[rows]
        logits = iter(self.network.decoder.logits_by_row(wanted, adapted))
        for sequence, own in last_rows.items():
            self._states[sequence].logits = [next(logits) for _ in own]
        self.drafts.drafted += len(rows) - len(last_rows)

    def _count_wanted_rows(self, sequence: Sequence, span: Span) -> int:
        """Those at the end of the span whose logits are needed."""
        if self._states[sequence].scorer is not None:
            return span.length
        return max(span.end + 1 - len(sequence.tokens), 0)

    def _embed(self, spans: dict[Sequence, Span], adapted: list[AdaptedRows]) -> Tensor:
        tokens = []
        for sequence, span in spans.items():
            tokens += sequence.tokens[span.start : span.end]
            if sequence.drafts:  # a draft model may know more tokens; the chooser never takes those
                last = self.network.decoder.count_vocabulary(self._states[sequence].prompt.adapter) - 1
                tokens += [min(token, last) for token in sequence.drafts]
        hidden = self.network.decoder.embed(tokens, adapted)
        first_row = 0
        for sequence, span in spans.items():
            state = self._states[sequence]
            for visual, places in zip(state.prompt.visuals, state.places, strict=True):
                inside = slice(bisect_left(places, span.start), bisect_left(places, span.end))
                if rows := [first_row + position - span.start for position in places[inside]]:
                    assert visual.embeddings is not None
                    hidden[rows] = visual.embeddings[inside]
            first_row += span.length
        return hidden

    def _adapted(self, row_counts: dict[Sequence, int]) -> list[AdaptedRows]:
        adapted, first = [], 0
        for adapter, sequences in groupby(row_counts, lambda sequence: self._states[sequence].prompt.adapter):
            end = first + sum(row_counts[sequence] for sequence in sequences)
            if adapter is not None:
                adapted.append(AdaptedRows(adapter, first, end))
            first = end
        return adapted

    def _score(self, state: _SequenceState, span: Span, hidden: Tensor) -> None:
        """After a preemption, rows come again that have been scored."""
        assert state.scorer is not None
        end = min(span.end, len(state.prompt.tokens) - 1)
        if state.scored < end:
            rows = hidden[state.scored - span.start : end - span.start]
            state.scorer(self.network.decoder.logits(rows, all_rows(state.prompt.adapter)))
            state.scored = end

    def _locate_visuals(self, prompt: Prompt) -> list[list[int]]:
        encoder = self.network.encoder
        if encoder is None:
            if prompt.visuals:
                raise HandrailError("This model reads text only.")
            return []
        side = encoder.tile_pixels
        if any(tile.shape != (3, side, side) for visual in prompt.visuals for tile in visual.tiles):
            raise HandrailError(f"The model takes square tiles of {side} pixels; these are not.")
        places = [position for position, token in enumerate(prompt.tokens) if token == encoder.placeholder]
        counts = [len(visual.layout) for visual in prompt.visuals]
        if sum(counts) != len(places):
            raise HandrailError(
                "The prompt's text holds image placeholders that no image fills; remove them."
            )
        return [places[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)]


def check_length(prompt_tokens: int, context_tokens: int) -> None:
    if prompt_tokens >= context_tokens:
        raise TooLongError(
            f"The prompt has {prompt_tokens} tokens, which leaves no room in the context of {context_tokens}."
        )


def block_bytes(network: Network, drafting: Drafting = DEFAULT_DRAFTING) -> int:
    own = len(network.decoder.layers) * network.ops.token_bytes(network.decoder.heads) * BLOCK_TOKENS
    return own + (block_bytes(drafting.model) if drafting.model else 0)


def capacity_within(
    cache_bytes: int, network: Network, drafting: Drafting = DEFAULT_DRAFTING
) -> SchedulerCapacity:
    decoder, size = network.decoder, block_bytes(network, drafting)
    if cache_bytes < size:
        raise HandrailError(f"The cache memory is too small: {BLOCK_TOKENS} tokens take {size:,} bytes.")
    return SchedulerCapacity(min(cache_bytes // size, blocks_for(decoder.context_tokens) * RUNNING_SEQUENCES))
