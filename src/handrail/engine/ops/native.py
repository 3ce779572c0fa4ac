"""The operations on our own CPU kernels. All that can be is bound at load, as a step makes many calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import cast

import torch  # before the kernels, so that they find its OpenMP library and share its threads
from torch import Tensor

from handrail.core.specs import Weights
from handrail.engine.blocks import Span, blocks_for
from handrail.engine.ops import _kernels
from handrail.engine.ops.experts import RoutedExperts, UnreadStack, stack_experts
from handrail.engine.ops.fitting import FittableMatrix
from handrail.engine.ops.interface import (
    Attention,
    AttentionLayer,
    ExpertActivation,
    ExpertNorm,
    Experts,
    Heads,
    LazyExperts,
    LazyMatrices,
    Linear,
    Prologue,
    Role,
    RowFunction,
    TransformerLayer,
    Updates,
)
from handrail.engine.ops.matrices import Codebook, Matrix, stack_matrices
from handrail.engine.ops.memory import Arena, Workspace
from handrail.engine.ops.native_attention import (
    NativeAttention,
    NativeKvCache,
    Packing,
    RowParts,
    SequenceAttention,
)
from handrail.engine.ops.native_experts import FusedExperts, NativeGroupedProduct
from handrail.engine.ops.native_linear import NativeLinear, describe_product
from handrail.engine.ops.native_recurrence import NativeRecurrence
from handrail.engine.ops.native_tasks import Task, view
from handrail.engine.ops.packing import PANEL, CpuTraits, PackedFormat, PackedMatrix, pack
from handrail.engine.ops.quantise import choose_storage
from handrail.engine.ops.weight_cache import WeightCache
from handrail.engine.pausing import is_pausable, pause

_WITHOUT_VNNI = ("avx2", "avx512")  # of the x86 sets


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
        arguments = describe_product(packed, lazy.inputs, lazy.outputs, bias, prologue)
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
        arguments = describe_product(packed, lazy.inputs, lazy.outputs, lazy.bias, prologue)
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

    def kv_cache(self, heads: Heads, layers: Sequence[AttentionLayer], block_count: int) -> NativeKvCache:
        return NativeKvCache(self.run_tasks, heads, layers, block_count, self._packing)

    def capture(
        self,
        run: RowFunction,
        inputs: Sequence[Tensor],
        attentions: Sequence[Attention],
        linears: Sequence[Linear],
        obstacle: str = "",
    ) -> RowFunction:
        return run

    def recurrence(self, spans: Sequence[Span]) -> NativeRecurrence:
        return NativeRecurrence(self.run_tasks, spans)

    def full_attention(self, heads: Heads, row_count: int, tile_count: int = 1) -> Attention:
        each = blocks_for(row_count)
        spans = [Span(0, row_count, range(tile * each, (tile + 1) * each)) for tile in range(tile_count)]
        packing = self._packing.for_whole_sequences()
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
        return SequenceAttention.of(heads, layer, packing, parts, causal=causal)

    def run_layers(
        self, layers: Sequence[TransformerLayer], hidden: Tensor, attend: Attention, updates: Updates
    ) -> Tensor:
        assert isinstance(attend, NativeAttention)
        if not (own := cast(Sequence[Sequence[NativeLinear]], layers)):
            return hidden
        result = hidden.clone()
        widths = (own[0][0].outputs, attend.width, own[0][2].outputs)
        rows, sizes = view(result), [len(hidden) * width * torch.float32.itemsize for width in widths]
        with self.workspace.lend(sizes) as (heads, mixed, inner):
            tasks: list[Task] = []
            for index, (qkv, merge, up, down) in enumerate(own):
                tasks += (
                    qkv.describe(rows, None, heads, updates.get(qkv, ())),
                    attend.describe(index, heads, mixed),
                    merge.describe(mixed, rows, rows, updates.get(merge, ())),
                    up.describe(rows, None, inner, updates.get(up, ())),
                    down.describe(inner, rows, rows, updates.get(down, ())),
                )
            for part in [(task,) for task in tasks] if is_pausable() else [tuple(tasks)]:
                pause()
                self.run_tasks(part)
        return result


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
