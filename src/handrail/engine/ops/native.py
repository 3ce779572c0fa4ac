"""The operations on our own CPU kernels. All that can be is bound at load, as a step makes many calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import accumulate, repeat
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch  # before the kernels, so that they find its OpenMP library and share its threads
from torch import Tensor
from torch.nn import functional

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import Weights
from handrail.engine.blocks import BLOCK_TOKENS, Span, blocks_for
from handrail.engine.ops import _kernels
from handrail.engine.ops.experts import RoutedExperts, UnreadStack, stack_experts
from handrail.engine.ops.fitting import FittableMatrix
from handrail.engine.ops.interface import (
    Activation,
    AdaptedLayers,
    Attention,
    AttentionLayer,
    ExpertActivation,
    ExpertNorm,
    Experts,
    Heads,
    LayerNorm,
    LazyExperts,
    LazyMatrices,
    Linear,
    LowRankPart,
    Norm,
    Prologue,
    RmsNorm,
    Role,
    RowFunction,
    RowUpdate,
    TransformerLayer,
    Updates,
)
from handrail.engine.ops.matrices import Codebook, Matrix, stack_matrices
from handrail.engine.ops.memory import Arena, Workspace
from handrail.engine.ops.native_experts import FusedExperts, NativeGroupedProduct
from handrail.engine.ops.native_recurrence import NativeRecurrence
from handrail.engine.ops.packing import PANEL, CpuTraits, PackedFormat, PackedMatrix, pack, pack_update
from handrail.engine.ops.quantise import choose_storage
from handrail.engine.ops.weight_cache import WeightCache
from handrail.engine.pausing import is_pausable, pause

_Arguments = tuple[object, ...]
_Call = tuple[_Arguments, ...]  # `read_task` in kernels/module.c reads it
_Run = Callable[[tuple[_Call, ...]], None]
_MAX_HEAD_SIZE = 576
_ENDLESS_WINDOW = 2**62
_BIAS_MARGIN = 16  # as in kernels/kernels.h
_WITHOUT_VNNI = ("avx2", "avx512")  # of the x86 sets
_ACTIVATION_NUMBERS = {
    Activation.GELU_TANH: 3,
    Activation.SILU_GATE: 4,
    Activation.GELU: 5,
    Activation.QUICK_GELU: 6,
    Activation.RELU: 7,
    Activation.SILU: 8,
    Activation.GELU_TANH_GATE: 9,
}


class RowParts(IntEnum):
    """What the rows of an attention hold, as in kernels/kernels.h."""

    ALL = 0
    KEYS_AND_VALUES = 1  # they are only stored, and the result is empty
    QUERIES = 2


@dataclass(frozen=True, slots=True, eq=False)
class NativeLinear:
    run: _Run
    update_arena: Arena
    rounds_updates: bool  # to bfloat16, whose error is far below that of weights in 8 bits or fewer
    arguments: _Arguments
    inputs: int
    outputs: int
    before_next_product: list[Callable[[Tensor], None]]  # each is given the rows, once

    def __call__(
        self, rows: Tensor, residual: Tensor | None = None, updates: Sequence[RowUpdate] = ()
    ) -> Tensor:
        while self.before_next_product:
            self.before_next_product.pop()(rows)
        result = _empty(len(rows), self.outputs)
        added = None if residual is None else residual.numpy()
        self.run((self.describe(rows.numpy(), added, result.numpy(), updates),))
        return result

    def describe(
        self, source: object, residual: object, result: object, updates: Sequence[RowUpdate]
    ) -> _Call:
        return (*self.arguments, source, residual, result), tuple(updates)

    def prepare_update(
        self, parts: Sequence[LowRankPart], affine: Tensor | None = None, norm: Norm | None = None
    ) -> object:
        """A step of a few rows takes as long as its bytes do to read, so they are halved if they can be."""
        table, *matrices = pack_update(parts, self.inputs)
        is_bfloat16 = self.rounds_updates or all(torch.equal(one.bfloat16().float(), one) for one in matrices)
        if is_bfloat16:
            matrices = [one.bfloat16().view(torch.int16) for one in matrices]
        packed = map(self.update_arena.copy, (table, *matrices))
        return (*packed, _floats(affine), *_describe(norm)[2:], is_bfloat16)


class Packing(NamedTuple):
    """How many of attention's numbers share a 32-bit word: 1 float, or 2 or 4 integers."""

    keys: int
    values: int

    def lines(self, heads: Heads) -> tuple[int, int]:
        """`key_lines` and `value_lines` in kernels/kernels.h: the words of a token in each kind of block."""
        padded, scales = heads.size + -heads.size % PANEL, 2 if self.keys > 1 else 0
        return -(-heads.size // self.keys) + scales, padded // self.values


@dataclass(frozen=True, slots=True)
class NativeAttention:
    run: _Run
    step: _Arguments
    layers: Sequence[_Arguments]
    width: int

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        result = _empty(len(qkv), self.width)
        self.run((self.describe(layer, qkv.numpy(), result.numpy()),))
        return result

    def describe(self, layer: int, qkv: object, result: object, parts: RowParts = RowParts.ALL) -> _Call:
        # Where nothing is kept, all layers use the memory of one.
        return ((*self.step, *self.layers[layer % len(self.layers)], parts, qkv, result),)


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


@dataclass(frozen=True, slots=True, eq=False)
class SequenceAttention:
    """One layer's, over whole sequences. Nothing is kept, so all layers may share their scratch memory."""

    form: _Arguments
    layer: _Arguments
    key_bytes: int  # of a block
    block_bytes: int  # with its values

    def describe(self, layout: SequenceLayout, scratch: memoryview, qkv: object, result: object) -> _Call:
        middle, end = len(layout.blocks) * self.key_bytes, len(layout.blocks) * self.block_bytes
        return ((*self.form, *layout, None, scratch[:middle], scratch[middle:end], *self.layer, qkv, result),)


class NativeOps:
    device = torch.device("cpu")
    is_asynchronous = False
    is_batch_invariant = True

    def __init__(self, weights: Weights, instruction_set: str, threads: int) -> None:
        self.weights = weights
        self._packing = _choose_packing(weights, instruction_set)
        self.description = f"native ({instruction_set}, {threads} thread{'s' if threads > 1 else ''})"
        self.threads = threads
        self.run_on = partial(_kernels.run, _kernels.instruction_sets().index(instruction_set))
        self.run_tasks = partial(self.run_on, threads)
        self._cpu = CpuTraits(
            saturates=instruction_set in _WITHOUT_VNNI, shifts=instruction_set.startswith("avx512")
        )
        self._fittable: list[FittableMatrix] | None = None
        self._weight_cache: WeightCache | None = None
        self.workspace = Workspace()
        self._weight_arena = Arena(2**26)
        self._update_arena = Arena(2**23)  # adapters come and go, and one keeps all of a region

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", torch.float32)

    def token_bytes(self, heads: Heads) -> int:
        return heads.kv_count * sum(self._packing.lines(heads)) * torch.float32.itemsize

    def linear(
        self, weight: Matrix, bias: Tensor | None = None, prologue: Prologue = None, role: Role = Role.DECODER
    ) -> Linear:
        outputs, inputs = weight.shape
        return self.joint_linear(LazyMatrices("", outputs, inputs, lambda: [weight]), bias, prologue, role)

    def joint_linear(self, lazy: LazyMatrices, bias: Tensor | None, prologue: Prologue, role: Role) -> Linear:
        packed, is_cached, save = self._pack(lazy, role)
        hooks: list[Callable[[Tensor], None]] = []
        is_in_four_bits = packed.format in (PackedFormat.INT4, PackedFormat.BYTE_CODED)
        if self._fittable is not None and is_in_four_bits and lazy.is_fittable:
            repack = partial(pack, storage=self.weights, cpu=self._cpu, allocate=lambda _: packed.data)
            code = Codebook(self.weights.value)
            self._fittable.append(FittableMatrix(lazy, prologue, code, repack, save, is_cached, hooks))
        elif not is_cached:
            save()
        arguments = _describe_product(packed, lazy.inputs, lazy.outputs, bias, prologue)
        is_quantised = self.weights not in (Weights.EXACT, Weights.AUTO)
        return NativeLinear(
            self.run_tasks, self._update_arena, is_quantised, arguments, lazy.inputs, lazy.outputs, hooks
        )

    def experts(
        self, up: LazyExperts, activation: ExpertActivation, down: LazyExperts, norm: ExpertNorm | None = None
    ) -> Experts:
        prologue, activate = (None, activation) if callable(activation) else (activation, _unchanged)
        first, second = self._group(up, None), self._group(down, prologue)
        if prologue is not None and norm is None:
            return FusedExperts(first, second)
        return RoutedExperts(_unchanged, first, activate, second, norm)

    def _group(self, lazy: LazyExperts, prologue: Prologue) -> NativeGroupedProduct:
        padded = lazy.outputs + -lazy.outputs % PANEL
        stack = LazyMatrices(
            lazy.name, lazy.experts * padded, lazy.inputs, lambda: [stack_experts(lazy, padded, self.device)]
        )
        unread = None if self.weights in (Weights.EXACT, Weights.AUTO) else UnreadStack(lazy, padded)
        packed, is_cached, save = self._pack(stack, Role.DECODER, unread)
        if not is_cached:
            save()
        arguments = _describe_product(packed, lazy.inputs, lazy.outputs, lazy.bias, prologue)
        return NativeGroupedProduct(self.run_tasks, arguments, lazy.experts, lazy.outputs)

    def _pack(
        self, lazy: LazyMatrices, role: Role, unread: UnreadStack | None = None
    ) -> tuple[PackedMatrix, bool, Callable[[], None]]:
        """With whether it came from the cache, and a function that puts it there.

        unread: the same matrix, which then is never whole in floats.
        """
        cache, allocate = self._weight_cache if lazy.name else None, self._weight_arena.allocate
        key = f"{lazy.name} {lazy.outputs} {lazy.inputs} {role.value}"
        packed = cached = cache.read(key, allocate) if cache else None
        if packed is None:
            weight = unread or stack_matrices(lazy.read())
            storage = (
                self.weights
                if isinstance(weight, UnreadStack)
                else choose_storage(weight, self.weights, role)
            )
            if role is Role.ENCODER_QKV and storage is Weights.INT8 and self._cpu.saturates:
                storage = Weights.AUTO
            packed = pack(weight, storage, self._cpu, allocate)
        return packed, cached is not None, partial(cache.write_later, key, packed) if cache else lambda: None

    @contextmanager
    def collecting_fittable(self) -> Iterator[list[FittableMatrix]]:
        """The 4-bit matrices that are packed meanwhile. It is for the caller to save them."""
        self._fittable = []
        try:
            yield self._fittable
        finally:
            self._fittable = None

    def cache_weights(self, root: Path, checkpoint: str, limit_bytes: int) -> None:
        self._weight_cache = WeightCache(root, f"{checkpoint} {self.weights} {self._cpu}", limit_bytes)

    def finish_caching(self) -> None:
        if self._weight_cache:
            self._weight_cache.wait()

    def kv_cache(self, heads: Heads, layers: Sequence[AttentionLayer], block_count: int) -> "NativeKvCache":
        return NativeKvCache(self.run_tasks, heads, layers, block_count, self._packing)

    def capture(
        self,
        run: RowFunction,
        inputs: Sequence[Tensor],
        attentions: Sequence[Attention],
        linears: Sequence[Linear],
    ) -> RowFunction:
        return run

    def recurrence(self, spans: Sequence[Span]) -> NativeRecurrence:
        return NativeRecurrence(self.run_tasks, spans)

    def full_attention(self, heads: Heads, row_count: int, tile_count: int = 1) -> Attention:
        each = blocks_for(row_count)
        spans = [Span(0, row_count, range(tile * each, (tile + 1) * each)) for tile in range(tile_count)]
        packing = Packing(self._packing.values, self._packing.values)
        cache = NativeKvCache(self.run_tasks, heads, [AttentionLayer()], tile_count * each, packing)
        return cache.attention(spans, None, causal=False)

    def sequence_attention(
        self,
        heads: Heads,
        layer: AttentionLayer,
        *,
        causal: bool,
        is_exact: bool = False,
        parts: RowParts = RowParts.ALL,
    ) -> SequenceAttention:
        packing = Packing(1, 1) if is_exact else self._packing
        if not causal and not layer.soft_cap and layer.sinks is None:  # `packings_fit` in kernels/module.c
            packing = Packing(packing.values, packing.values)
        keys, values = (heads.kv_count * lines * BLOCK_TOKENS * 4 for lines in packing.lines(heads))
        form = (heads.query_count, heads.kv_count, heads.size, *packing, causal)
        return SequenceAttention(form, (*_describe_layer(layer, heads), parts), keys, keys + values)

    def run_layers(
        self, layers: Sequence[TransformerLayer], hidden: Tensor, attend: Attention, updates: Updates
    ) -> Tensor:
        assert isinstance(attend, NativeAttention)
        if not (own := cast(Sequence[Sequence[NativeLinear]], layers)):
            return hidden
        result = hidden.clone()
        widths = (own[0][0].outputs, attend.width, own[0][2].outputs)
        rows, sizes = _view(result), [len(hidden) * width * torch.float32.itemsize for width in widths]
        with self.workspace.lend(sizes) as (heads, mixed, inner):
            calls: list[_Call] = []
            for index, (qkv, merge, up, down) in enumerate(own):
                calls += (
                    qkv.describe(rows, None, heads, updates.get(qkv, ())),
                    attend.describe(index, heads, mixed),
                    merge.describe(mixed, rows, rows, updates.get(merge, ())),
                    up.describe(rows, None, inner, updates.get(up, ())),
                    down.describe(inner, rows, rows, updates.get(down, ())),
                )
            for part in [(call,) for call in calls] if is_pausable() else [tuple(calls)]:
                pause()
                self.run_tasks(part)
        return result


class NativeKvCache:
    def __init__(
        self, run: _Run, heads: Heads, layers: Sequence[AttentionLayer], block_count: int, packing: Packing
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
        keys, values = (_empty(*blocks, lines, BLOCK_TOKENS) for lines in packing.lines(heads))
        self._halves = keys.numpy(), values.numpy()
        self._layers = [
            (_view(keys[at]), _view(values[at]), *_describe_layer(layer, heads))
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
        stores: bool = True,
    ) -> NativeAttention:
        """Unless it `stores`, a span's rows see only the keys before its start, as in cross-attention."""
        first_rows = accumulate((span.length for span in spans), initial=0)
        first_blocks = accumulate((len(span.blocks) for span in spans), initial=0)
        layout = [
            (next(first_rows), one.length, one.start, next(first_blocks), one.end if stores else one.start)
            for one in spans
        ]
        table = [block for span in spans for block in span.blocks]
        places = (np.array(numbers, np.int32).data for numbers in (layout, table))
        heads, angles = self._heads, None if rotary is None else _view(rotary)
        step = (heads.query_count, heads.kv_count, heads.size, *self._packing, causal, *places, angles)
        layers = list(self._layers)
        for index, layer in (adapted or {}).items():
            layers[index] = (*layers[index][:2], *_describe_layer(layer, heads))
        return NativeAttention(self._run, step, layers, heads.query_count * heads.size)


def has_fast_int16(instruction_set: str) -> bool:
    """Only x86's vectors multiply 16-bit integers faster than floats."""
    return instruction_set.startswith("avx")


def _choose_packing(weights: Weights, instruction_set: str) -> Packing:
    """A decoder's keys never take bytes: they have outliers, and their mean is not known in advance."""
    if weights is Weights.EXACT or not has_fast_int16(instruction_set):
        return Packing(1, 1)
    has_vnni = instruction_set not in _WITHOUT_VNNI
    return Packing(2, 4 if has_vnni and weights is not Weights.AUTO else 2)


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def _view(tensor: Tensor) -> memoryview:
    """It hands out its buffer much sooner than an array does."""
    return tensor.numpy().data


def _floats(vector: Tensor | None) -> memoryview | None:
    return None if vector is None else _view(vector.detach().to("cpu", torch.float32).contiguous())


def _describe_product(
    packed: PackedMatrix, inputs: int, outputs: int, bias: Tensor | None, prologue: Prologue
) -> _Arguments:
    matrix = packed.format, inputs, outputs, _view(packed.data), _floats(packed.levels)
    return *matrix, _floats(bias), *_describe(prologue)


def _describe(prologue: Prologue) -> tuple[int, float, memoryview | None, memoryview | None]:
    """The number of the `Prologue` in kernels/kernels.h, then the norm's epsilon, weight and bias."""
    match prologue:
        case None:
            return 0, 0.0, None, None
        case RmsNorm(weight, epsilon):
            return 1, epsilon, _floats(weight), None
        case LayerNorm(weight, bias, epsilon):
            return 2, epsilon, _floats(weight), _floats(bias)
        case Activation():
            return _ACTIVATION_NUMBERS[prologue], 0.0, None, None


def _describe_layer(layer: AttentionLayer, heads: Heads) -> list[object]:
    """In the order of `read_attention` in kernels/module.c."""
    reaches = [_ENDLESS_WINDOW if one is None else one for one in (layer.window, layer.lookahead)]
    if (bias := layer.distance_bias) is not None:
        bias = functional.pad(bias, (_BIAS_MARGIN, _BIAS_MARGIN), mode="replicate")
    scale = heads.size**-0.5 if layer.scale is None else layer.scale
    described: list[object] = [*reaches, float(scale), float(layer.soft_cap or 0)]
    described += _floats(layer.sinks), _floats(bias)
    for norm in (layer.query_norm, layer.key_norm):
        described += (None, 0.0) if norm is None else (_floats(norm.weight), norm.epsilon)
    return described
