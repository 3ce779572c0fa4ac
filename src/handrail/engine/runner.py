"""Computes one step's spans on the network, and keeps the logits that they end in.

On a GPU nothing here waits for the device, unless a prompt is scored or an adapter has its own embeddings.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, groupby

from torch import Tensor

from handrail.engine.blocks import Span
from handrail.engine.models import Network
from handrail.engine.models.projection import AdaptedRows, Adapter, all_rows
from handrail.engine.ops.devices import take_rows, upload
from handrail.engine.scheduler import SchedulerCapacity
from handrail.engine.sequence import Sequence
from handrail.engine.visual import Visual

_SCORED_ROWS = 256  # at a time: the logits of a GPU's whole step would take gigabytes

Scorer = Callable[[Tensor], None]  # is given the logits of a prompt's rows in order, all but the last


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    visuals: tuple[Visual, ...] = ()  # their embeddings replace those of the placeholder tokens, in order
    adapter: Adapter | None = None
    salt: bytes = b""  # only prompts with equal salts share cached blocks


@dataclass(slots=True)
class SequenceState:
    prompt: Prompt
    places: list[list[int]]  # for each visual, the positions that it fills
    scorer: Scorer | None
    scored: int = 0
    logits: list[Tensor] = field(default_factory=list)  # after its last token and after each draft


class ModelRunner:
    def __init__(
        self, network: Network, capacity: SchedulerCapacity, states: Mapping[Sequence, SequenceState]
    ) -> None:
        self._decoder = network.decoder
        self._device = network.ops.device
        self._cache = network.decoder.make_cache(capacity.block_count, capacity.step_tokens)
        self._states = states

    def compute(self, spans: dict[Sequence, Span], drawn: Tensor | None = None) -> list[Sequence]:
        """Returns the sequences that now have logits. `drawn` holds the tokens that are pending."""
        decoder = self._decoder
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
        hidden = self._embed(spans, adapted)
        if drawn is not None:
            self._embed_pending(hidden, spans, drawn)
        hidden = decoder.some_rows(hidden, attend, adapted, rows)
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
        logits = iter(self._decoder.logits_by_row(take_rows(hidden, rows), adapted))
        for sequence, own in last_rows.items():
            self._states[sequence].logits = [next(logits) for _ in own]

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
                last = self._decoder.count_vocabulary(self._states[sequence].prompt.adapter) - 1
                tokens += [min(token, last) for token in sequence.drafts]
        hidden = self._decoder.embed(tokens, adapted)
        first_row = 0
        for sequence, span in spans.items():
            state = self._states[sequence]
            for visual, places in zip(state.prompt.visuals, state.places, strict=True):
                inside = slice(bisect_left(places, span.start), bisect_left(places, span.end))
                if rows := [first_row + position - span.start for position in places[inside]]:
                    assert visual.embeddings is not None
                    hidden[upload(rows, self._device)] = visual.embeddings[inside]
            first_row += span.length
        return hidden

    def _embed_pending(self, hidden: Tensor, spans: dict[Sequence, Span], drawn: Tensor) -> None:
        ends = accumulate(span.length for span in spans.values())
        pairs = [
            (end - 1, one.pending)
            for (one, span), end in zip(spans.items(), ends, strict=True)
            if one.pending is not None and span.end == len(one.tokens)
        ]
        if pairs:
            rows, sources = upload(pairs, self._device).unbind(1)
            hidden[rows] = self._decoder.look_up(drawn[sources])

    def _adapted(self, row_counts: dict[Sequence, int]) -> list[AdaptedRows]:
        adapted, first = [], 0
        for adapter, sequences in groupby(row_counts, lambda sequence: self._states[sequence].prompt.adapter):
            end = first + sum(row_counts[sequence] for sequence in sequences)
            if adapter is not None:
                adapted.append(AdaptedRows(adapter, first, end))
            first = end
        return adapted

    def _score(self, state: SequenceState, span: Span, hidden: Tensor) -> None:
        """After a preemption, rows come again that have been scored."""
        assert state.scorer is not None
        while state.scored < (
            end := min(span.end, len(state.prompt.tokens) - 1, state.scored + _SCORED_ROWS)
        ):
            rows = hidden[state.scored - span.start : end - span.start]
            state.scorer(self._decoder.logits(rows, all_rows(state.prompt.adapter)))
            state.scored = end
