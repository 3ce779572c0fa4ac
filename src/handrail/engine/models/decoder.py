"""What the engine asks of a text decoder, and the ends that all have: embeddings and an output layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from handrail.engine.blocks import Span, blocks_for
from handrail.engine.models.pictures import PromptLayout
from handrail.engine.models.projection import Adapted, Adapter, Projection, among_rows
from handrail.engine.ops.devices import take_rows, upload
from handrail.engine.ops.interface import Ops


class RowValues(NamedTuple):
    """Both are on the device."""

    rows: Tensor
    values: Tensor


@dataclass(frozen=True, slots=True)
class PackedBatch:
    """One step. Its rows are the tokens of the spans, end to end."""

    spans: Sequence[Span]
    tokens: list[int]
    positions: list[int]
    wanted: list[int]  # the rows whose logits are needed, ascending
    adapted: Adapted = ()
    drawn: RowValues | None = None  # tokens that only the device knows yet, in place of those in `tokens`
    pictures: Sequence[RowValues] = ()  # embeddings in place of the tokens' own
    lengths: Sequence[int] = field(default=(), kw_only=True)  # of the spans' sequences; none: they end there
    layouts: Mapping[int, PromptLayout] = field(default_factory=dict, kw_only=True)  # by the span's number


def positions_in(spans: Sequence[Span]) -> list[int]:
    return [position for span in spans for position in range(span.start, span.end)]


# Gives float32 [vocabulary] for each wanted row, on the device. Take them all before the next step.
Forward = Callable[[PackedBatch], Iterator[Tensor]]


class Decoder(ABC):
    description: str  # for the start-up summary
    context_tokens: int
    token_bytes: int  # in the KV cache, over all layers
    state_bytes = 0  # what recurrent layers keep for one sequence, however long
    short_tokens: int | None = None  # all the tokens of a longer sequence are computed in another way
    has_other_tables = False  # with a row for each token, beside the embeddings
    counts_padding = False  # in transformers, padding on the left moves a token's position
    is_batch_invariant: bool

    def __init__(
        self, ops: Ops, embedding_layer: str, embeddings: Tensor, output: Projection, *, is_tied: bool
    ) -> None:
        self.ops = ops
        self.embedding_layer = embedding_layer
        self.embeddings = embeddings.to(ops.device)  # in the checkpoint's type
        self.vocabulary_size, self.width = embeddings.shape
        self.output = output
        (self.output_layer,) = output.outputs
        self.is_tied = is_tied

    @abstractmethod
    def start(self, block_count: int, step_tokens: int, state_count: int = 1) -> Forward:
        """With new caches. With no `step_tokens` it is for a few steps only, so nothing is captured."""

    @abstractmethod
    def call_each_layer(self, batch: PackedBatch) -> None:
        """A step with caches of its own and no logits, in which Python calls each `Linear` on all rows."""

    def count_vocabulary(self, adapter: Adapter | None) -> int:
        """The tokens that a prompt may hold."""
        return adapter.embeddings.token_count if adapter and adapter.embeddings else self.vocabulary_size

    def upload_tokens(self, batch: PackedBatch) -> Tensor:
        """One that only an adapter knows becomes the base's last; `embed` overwrites its row."""
        ids = torch.tensor(batch.tokens)
        ids = upload(ids.clamp_(max=self.vocabulary_size - 1) if batch.adapted else ids, self.ops.device)
        if batch.drawn is not None:
            ids[batch.drawn.rows] = batch.drawn.values
        return ids

    def embed(self, ids: Tensor, batch: PackedBatch) -> Tensor:
        hidden = self.ops.place(self.embeddings[ids])
        for one in batch.adapted:
            if own := one.adapter.embeddings:
                rows = slice(one.first, one.end)
                hidden[rows] = self.ops.place(own(torch.tensor(batch.tokens[rows])))
        return hidden

    def logits(self, hidden: Tensor, adapted: Adapted = ()) -> Tensor:
        """For rows that have one vocabulary, as those of one adapter have."""
        if any(one.adapter.output for one in adapted):
            return torch.stack(self.logits_by_row(hidden, adapted))
        return self.output(hidden, adapted).float()

    def logits_by_row(self, hidden: Tensor, adapted: Adapted) -> list[Tensor]:
        """An adapter's vocabulary may have another size."""
        every = range(len(hidden))
        own = [(one.adapter.output, every[one.first : one.end]) for one in adapted if one.adapter.output]
        if not own:
            return list(self.logits(hidden, adapted))
        logits: dict[int, Tensor] = {}
        if shared := [row for row in every if not any(row in rows for one, rows in own if one.is_whole)]:
            products = self.output(take_rows(hidden, shared), among_rows(adapted, shared)).float()
            logits.update(zip(shared, products, strict=True))
        for output, rows in own:
            given = [logits[row] for row in rows if row in logits]
            logits.update(zip(rows, output(hidden[rows.start : rows.stop], given), strict=True))
        return [logits[row] for row in every]


def score_alone(decoder: Decoder, tokens: list[int]) -> Tensor:
    """[tokens, vocabulary], from one step with a cache of its own."""
    rows, blocks = list(range(len(tokens))), range(blocks_for(len(tokens)))
    forward = decoder.start(len(blocks), 0)
    return torch.stack(list(forward(PackedBatch([Span(0, len(tokens), blocks)], tokens, rows, rows))))
