"""An encoder's pass, which leaves keys and values for the decoder, and one step of the decoder.

A source and a call each own their cache, so nothing is reserved or shared between calls. They meet only in
the matrix products, which give a row the same result whatever is beside it.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.blocks import Span, blocks_for
from handrail.engine.ops.interface import AttentionLayer, Ops
from handrail.engine.ops.memory import reserve
from handrail.engine.ops.native import NativeOps
from handrail.engine.ops.native_attention import NativeKvCache, RowParts, SequenceLayout
from handrail.engine.ops.native_linear import NativeLinear
from handrail.engine.ops.native_tasks import Task, empty_floats
from handrail.engine.seq2seq.families import read_parts
from handrail.engine.seq2seq.stacks import FLOAT_BYTES


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class EncodedSource:
    states: Tensor  # [rows, width], before the encoder's last norm
    layout: SequenceLayout
    layers: Sequence[memoryview]  # the keys and values that each layer of the decoder reads
    aligned_keys: dict[int, Tensor] = field(default_factory=dict)  # by layer: [heads, size, rows]


class DecoderInput(NamedTuple):
    hidden: Tensor  # the rows of the spans, end to end
    cache: NativeKvCache
    spans: Sequence[Span]  # of one length
    readers: Sequence[tuple[EncodedSource, int]]  # with the number of consecutive rows that attend to each
    wants_all: bool  # the logits of every row, and not of each span's last


class DecoderOutput(NamedTuple):
    logits: Tensor
    queries: Tensor  # of cross-attention: [layers, rows, heads * size]


class Seq2SeqNetwork:
    def __init__(self, model: Any, ops: Ops) -> None:
        if not isinstance(ops, NativeOps):
            raise HandrailError(
                "Encoder-decoders are packed only for the CPU kernels.", ErrorCode.UNSUPPORTED
            )
        parts = read_parts(model, ops)
        self.encoder, self.decoder = parts.encoder, parts.decoder
        self._projections = cast(Sequence[NativeLinear], parts.cross_projections)
        self._output = parts.output
        self._ops = ops
        self._spare = deque[Tensor](maxlen=2)  # new memory would fault in again for each window
        self._attention = ops.sequence_attention(self.encoder.heads, self.encoder.attention, causal=False)
        self._scale = self.decoder.attention.scale or self.decoder.heads.size**-0.5
        self._store, self._cross = (
            ops.sequence_attention(
                self.decoder.heads, AttentionLayer(scale=self._scale), causal=False, parts=one
            )
            for one in (RowParts.KEYS_AND_VALUES, RowParts.QUERIES)
        )

    def self_cache(self, block_count: int) -> NativeKvCache:
        layers = [self.decoder.attention] * len(self.decoder.layers)
        return self._ops.kv_cache(self.decoder.heads, layers, block_count)

    def count_source_bytes(self, rows: int) -> int:
        return len(self._projections) * blocks_for(rows) * self._cross.block_bytes

    def encode(self, sources: Sequence[Tensor], results: list[EncodedSource]) -> Iterator[None]:
        """Yields between layers. sources: each [rows, width], from the encoder's `embed`."""
        hidden, lengths = torch.cat(list(sources)), [len(source) for source in sources]
        rows, layout = hidden.numpy().data, SequenceLayout.of(lengths, lengths)
        sizes = [*self.encoder.count_bytes(len(hidden)), len(layout.blocks) * self._attention.block_bytes]
        for own, mlp in self.encoder.layers:
            with self._ops.workspace.lend(sizes) as (qkv, mixed, inner, scratch):
                attend = self._attention.describe(layout, scratch, qkv, mixed)
                self._ops.run_tasks(
                    (*own.describe(rows, qkv, [attend], mixed), *mlp.describe(rows, inner, (), inner))
                )
            yield
        for states in hidden.split(lengths):
            size, spare = self.count_source_bytes(len(states)), self._spare.pop() if self._spare else None
            region = spare if spare is not None and len(spare) >= size else reserve(size)
            memory = [one.numpy().data for one in region[:size].chunk(len(self._projections))]
            layout = SequenceLayout.of([len(states)], [len(states)])
            for projection, own_memory in zip(self._projections, memory, strict=True):
                with self._ops.workspace.lend([len(states) * projection.outputs * FLOAT_BYTES]) as (pairs,):
                    store = self._store.describe(layout, own_memory, pairs, pairs[:0])
                    self._ops.run_tasks((projection.describe(states.numpy(), None, pairs, ()), store))
                yield
            results.append(EncodedSource(states, layout, memory))
            weakref.finalize(results[-1], self._spare.append, region)

    def decode(self, inputs: Sequence[DecoderInput]) -> list[DecoderOutput]:
        hidden, counts = torch.cat([one.hidden for one in inputs]), [len(one.hidden) for one in inputs]
        width = self.decoder.heads.query_count * self.decoder.heads.size
        queries = empty_floats(len(self.decoder.layers), len(hidden), width)
        with self._ops.workspace.lend(self.decoder.count_bytes(len(hidden))) as memory:
            self._ops.run_tasks(tuple(self._describe_step(inputs, hidden.numpy().data, queries, *memory)))
        wanted = [
            rows if one.wants_all else rows[one.spans[0].length - 1 :: one.spans[0].length]
            for one, rows in zip(inputs, hidden.split(counts), strict=True)
        ]
        logits = self._output(torch.cat(wanted)).split([len(rows) for rows in wanted])
        return list(map(DecoderOutput, logits, queries.split(counts, 1)))

    def align(self, source: EncodedSource, queries: Tensor, heads: Mapping[int, list[int]]) -> list[Tensor]:
        """For each layer, the weights of those heads' cross-attention: [queries, heads, source's rows]."""
        weights, size = [], self.decoder.heads.size
        for layer, own in enumerate(queries.unflatten(2, (-1, size))):
            if layer not in heads:
                weights.append(own.new_empty(len(own), 0, len(source.states)))
                continue
            if layer not in source.aligned_keys:
                keys = self._projections[layer](source.states).unflatten(1, (-1, size))[:, heads[layer]]
                source.aligned_keys[layer] = keys.permute(1, 2, 0) * self._scale
            scores = own[:, heads[layer]].transpose(0, 1) @ source.aligned_keys[layer]
            weights.append(scores.softmax(2).transpose(0, 1))
        return weights

    def _describe_step(
        self,
        inputs: Sequence[DecoderInput],
        hidden: memoryview,
        queries: Tensor,
        qkv: memoryview,
        mixed: memoryview,
        inner: memoryview,
    ) -> Iterator[Task]:
        def split(buffer: memoryview, counts: list[int]) -> list[memoryview]:
            ends = (row * len(buffer) // len(hidden) for row in accumulate(counts, initial=0))
            return [buffer[start:end] for start, end in pairwise(ends)]

        counts = [len(one.hidden) for one in inputs]
        attentions = [one.cache.attention(one.spans, None) for one in inputs]
        calls = list(zip(attentions, split(qkv, counts), split(mixed, counts), strict=True))
        readers = [reader for one in inputs for reader in one.readers]
        counts = [count for _, count in readers]
        reads = [(one.layers, one.layout.read_by(count, len(one.states))) for one, count in readers]
        results, cross = split(mixed, counts), self._cross.describe
        for index, ((own, across, mlp), asked) in enumerate(
            zip(self.decoder.layers, queries.numpy(), strict=True)
        ):
            tasks = [attention.describe(index, rows, result) for attention, rows, result in calls]
            yield from own.describe(hidden, qkv, tasks, mixed)
            parts = zip(reads, split(asked.data.cast("B"), counts), results, strict=True)
            tasks = [cross(layout, layers[index], rows, result) for (layers, layout), rows, result in parts]
            yield from across.describe(hidden, asked.data, tasks, mixed)
            yield from mlp.describe(hidden, inner, (), inner)
