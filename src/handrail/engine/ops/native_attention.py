"""Attention on our own CPU kernels: over a paged cache, or over whole sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, repeat
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.blocks import BLOCK_TOKENS, Span, blocks_for
from handrail.engine.ops.interface import AdaptedLayers, AttentionLayer, Heads
from handrail.engine.ops.native_tasks import Arguments, RunTasks, Task, empty_floats, float_view, view
from handrail.engine.ops.packing import PANEL

_MAX_HEAD_SIZE = 576
_ENDLESS_WINDOW = 2**62
_BIAS_MARGIN = 16  # as in kernels/kernels.h


class RowParts(IntEnum):
    """What the rows of an attention hold, as in kernels/kernels.h."""

    ALL = 0
    KEYS_AND_VALUES = 1  # they are only stored, and the result is empty
    QUERIES = 2


class Packing(NamedTuple):
    """How many of attention's numbers share a 32-bit word: 1 float, or 2 or 4 integers."""

    keys: int
    values: int

    def lines(self, heads: Heads) -> tuple[int, int]:
        """`key_lines` and `value_lines` in kernels/kernels.h: the words of a token in each kind of block."""
        padded, scales = heads.size + -heads.size % PANEL, 2 if self.keys > 1 else 0
        return -(-heads.size // self.keys) + scales, padded // self.values

    def for_whole_sequences(self) -> "Packing":
        """Where all the keys arrive at once their mean is known, so they take as few bits as the values."""
        return Packing(self.values, self.values)


@dataclass(frozen=True, slots=True)
class NativeAttention:
    run: RunTasks
    step: Arguments
    layers: Sequence[Arguments]
    width: int

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        result = empty_floats(len(qkv), self.width)
        self.run((self.describe(layer, qkv.numpy(), result.numpy()),))
        return result

    def describe(self, layer: int, qkv: object, result: object) -> Task:
        own = self.layers[layer % len(self.layers)]  # where nothing is kept, all layers use the memory of one
        return ((*self.step, *own, qkv, result),)


class SequenceLayout(NamedTuple):
    """Whole sequences, one after another."""

    spans: memoryview
    blocks: memoryview

    @classmethod
    def of(cls, lengths: Sequence[int], key_counts: Sequence[int]) -> "SequenceLayout":
        """The rows of a sequence from its count of keys on are seen by none."""
        first_blocks = [*accumulate(map(blocks_for, lengths), initial=0)]
        spans = [*zip(accumulate(lengths, initial=0), lengths, repeat(0), first_blocks, key_counts)]
        return cls(np.array(spans, np.int32).data, np.arange(first_blocks[-1], dtype=np.int32).data)

    def read_by(self, queries: int, keys: int) -> "SequenceLayout":
        """For cross-attention to one sequence: the queries come after all its keys, and bring none."""
        return SequenceLayout(np.array([0, queries, keys, 0, keys], np.int32).data, self.blocks)


@dataclass(frozen=True, slots=True, eq=False)
class SequenceAttention:
    """One layer's, over whole sequences. Nothing is kept, so all layers may share their scratch memory."""

    form: Arguments
    layer: Arguments
    key_bytes: int  # of a block
    block_bytes: int  # with its values

    @classmethod
    def of(
        cls, heads: Heads, layer: AttentionLayer, packing: Packing, parts: RowParts, *, causal: bool
    ) -> "SequenceAttention":
        if not causal and not layer.soft_cap and layer.sinks is None:  # `packings_fit` in kernels/module.c
            packing = packing.for_whole_sequences()
        keys, values = (heads.kv_count * lines * BLOCK_TOKENS * 4 for lines in packing.lines(heads))
        form = (heads.query_count, heads.kv_count, heads.size, *packing, causal)
        return cls(form, _describe_layer(layer, heads, parts), keys, keys + values)

    def describe(self, layout: SequenceLayout, scratch: memoryview, qkv: object, result: object) -> Task:
        middle, end = len(layout.blocks) * self.key_bytes, len(layout.blocks) * self.block_bytes
        return ((*self.form, *layout, None, scratch[:middle], scratch[middle:end], *self.layer, qkv, result),)


class NativeKvCache:
    def __init__(
        self,
        run: RunTasks,
        heads: Heads,
        layers: Sequence[AttentionLayer],
        block_count: int,
        packing: Packing,
    ) -> None:
        if heads.size > _MAX_HEAD_SIZE:
            message = (
                f"Attention heads of size {heads.size} are not supported; the limit is {_MAX_HEAD_SIZE}."
            )
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
        self._run = run
        self._heads = heads
        self._packing = packing
        blocks = (len(layers), block_count, heads.kv_count)
        keys, values = (empty_floats(*blocks, lines, BLOCK_TOKENS) for lines in packing.lines(heads))
        self._halves = keys.numpy(), values.numpy()
        self._layers = [
            (view(keys[at]), view(values[at]), *_describe_layer(layer, heads))
            for at, layer in enumerate(layers)
        ]

    def copy_blocks(self, sources: list[int], targets: list[int]) -> None:
        """In every layer. A block may be among both."""
        for half in self._halves:
            half[:, targets] = half[:, sources]

    def attention(
        self,
        spans: Sequence[Span],
        rotary: Tensor | None,
        adapted: AdaptedLayers = None,
        *,
        causal: bool = True,
    ) -> NativeAttention:
        first_rows = accumulate((span.length for span in spans), initial=0)
        first_blocks = accumulate((len(span.blocks) for span in spans), initial=0)
        layout = [(next(first_rows), one.length, one.start, next(first_blocks), one.end) for one in spans]
        table = [block for span in spans for block in span.blocks]
        places = (np.array(numbers, np.int32).data for numbers in (layout, table))
        heads, angles = self._heads, None if rotary is None else view(rotary)
        step = (heads.query_count, heads.kv_count, heads.size, *self._packing, causal, *places, angles)
        layers = list(self._layers)
        for index, layer in (adapted or {}).items():
            layers[index] = (*layers[index][:2], *_describe_layer(layer, heads))
        return NativeAttention(self._run, step, layers, heads.query_count * heads.size)


def _describe_layer(layer: AttentionLayer, heads: Heads, parts: RowParts = RowParts.ALL) -> Arguments:
    """In the order of `read_attention` in kernels/module.c."""
    reaches = [_ENDLESS_WINDOW if one is None else one for one in (layer.window, layer.lookahead)]
    if (bias := layer.distance_bias) is not None:
        bias = functional.pad(bias, (_BIAS_MARGIN, _BIAS_MARGIN), mode="replicate")
    scale = heads.size**-0.5 if layer.scale is None else layer.scale
    described: list[object] = [*reaches, float(scale), float(layer.soft_cap or 0)]
    described += float_view(layer.sinks), float_view(bias)
    for norm in (layer.query_norm, layer.key_norm):
        described += (None, 0.0) if norm is None else (float_view(norm.weight), norm.epsilon)
    return *described, parts
