"""Computes one step's spans on the network, and keeps the logits that they end in.

On a GPU nothing here waits for the device, unless a prompt is scored or an adapter has its own embeddings.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, groupby, islice

import torch
from torch import Tensor

from handrail.core.owner import Owner
from handrail.engine.blocks import Span, blocks_for
from handrail.engine.models import Network
from handrail.engine.models.decoder import PackedBatch, RowValues, positions_in
from handrail.engine.models.pictures import PromptLayout
from handrail.engine.models.projection import AdaptedRows, Adapter
from handrail.engine.ops.devices import upload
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
    layout: PromptLayout | None = None  # from the tower's `arrange`
    owner: Owner = field(default_factory=Owner)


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
        self._forward = network.decoder.start(
            capacity.block_count, capacity.step_tokens, capacity.state_count
        )
        self._states = states

    @torch.inference_mode()
    def warm_up(self, token_count: int) -> None:
        """Compiles a long step's kernels and takes its memory, which would hold up or fail a request."""
        spans = [Span(0, token_count, range(blocks_for(token_count)))]
        list(self._forward(PackedBatch(spans, [0] * token_count, positions_in(spans), [token_count - 1])))

    def compute(self, spans: dict[Sequence, Span], drawn: Tensor | None = None) -> list[Sequence]:
        """Returns the sequences that now have logits. `drawn` holds the tokens that are pending."""
        # Rows with the same adapter go together, so that its matrices are read once.
        spans = {
            one: spans[one] for one in sorted(spans, key=lambda one: id(self._states[one].prompt.adapter))
        }
        counts = [self._count_wanted_rows(*pair) for pair in spans.items()]
        logits, ready = self._forward(self._pack(spans, counts, drawn)), []
        for (sequence, span), count in zip(spans.items(), counts, strict=True):
            state, kept = self._states[sequence], max(span.end + 1 - len(sequence.tokens), 0)
            if count > kept:
                self._score(state, span.start, islice(logits, count - kept))
            if kept:
                state.logits = list(islice(logits, kept))
                ready.append(sequence)
        return ready

    def fails_alone(self, sequence: Sequence, span: Span, drawn: Tensor | None) -> bool:
        """After a step that failed. Its caches may be half written, so no result is kept."""
        try:
            list(self._forward(self._pack({sequence: span}, [1], drawn)))
        except Exception:
            return True
        return False

    def _pack(self, spans: dict[Sequence, Span], counts: list[int], drawn: Tensor | None) -> PackedBatch:
        ends = list(accumulate(span.length for span in spans.values()))
        return PackedBatch(
            list(spans.values()),
            self._gather_tokens(spans),
            positions_in(list(spans.values())),
            [row for end, count in zip(ends, counts, strict=True) for row in range(end - count, end)],
            self._group_adapters(spans),
            None if drawn is None else self._locate_pending(spans, ends, drawn),
            list(self._locate_pictures(spans, ends)),
            lengths=[len(sequence.tokens) for sequence in spans],
            layouts={at: own for at, one in enumerate(spans) if (own := self._states[one].prompt.layout)},
        )

    def _count_wanted_rows(self, sequence: Sequence, span: Span) -> int:
        """Those at the end of the span whose logits are needed."""
        if self._states[sequence].scorer is not None:
            return span.length
        return max(span.end + 1 - len(sequence.tokens), 0)

    def _gather_tokens(self, spans: dict[Sequence, Span]) -> list[int]:
        tokens = []
        for sequence, span in spans.items():
            tokens += sequence.tokens[span.start : span.end]
            if sequence.drafts:  # a draft model may know more tokens; the chooser never takes those
                last = self._decoder.count_vocabulary(self._states[sequence].prompt.adapter) - 1
                tokens += [min(token, last) for token in sequence.drafts]
        return tokens

    def _locate_pictures(self, spans: dict[Sequence, Span], ends: list[int]) -> Iterator[RowValues]:
        for (sequence, span), end in zip(spans.items(), ends, strict=True):
            state = self._states[sequence]
            for visual, places in zip(state.prompt.visuals, state.places, strict=True):
                inside = slice(bisect_left(places, span.start), bisect_left(places, span.end))
                if rows := [end + position - span.end for position in places[inside]]:
                    assert visual.embeddings is not None
                    yield RowValues(upload(rows, self._device), visual.embeddings[inside])

    def _locate_pending(
        self, spans: dict[Sequence, Span], ends: list[int], drawn: Tensor
    ) -> RowValues | None:
        pairs = [
            (end - 1, one.pending)
            for (one, span), end in zip(spans.items(), ends, strict=True)
            if one.pending is not None and span.end == len(one.tokens)
        ]
        if not pairs:
            return None
        rows, sources = upload(pairs, self._device).unbind(1)
        return RowValues(rows, drawn[sources])

    def _group_adapters(self, spans: dict[Sequence, Span]) -> list[AdaptedRows]:
        adapted, first = [], 0
        for adapter, sequences in groupby(spans, lambda sequence: self._states[sequence].prompt.adapter):
            end = first + sum(spans[sequence].length for sequence in sequences)
            if adapter is not None:
                adapted.append(AdaptedRows(adapter, first, end))
            first = end
        return adapted

    def _score(self, state: SequenceState, start: int, logits: Iterator[Tensor]) -> None:
        """After a preemption, rows come again that have been scored, and those of the reply."""
        assert state.scorer is not None
        while rows := list(islice(logits, _SCORED_ROWS)):
            if new := rows[state.scored - start : max(len(state.prompt.tokens) - 1 - start, 0)]:
                state.scorer(torch.stack(new))
                state.scored += len(new)
            start += len(rows)
