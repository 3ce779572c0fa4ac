"""The operations on our own CPU kernels. All that can be is bound at load, as a step makes many calls."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch  # before the kernels, so that they find its OpenMP library and share its threads
from numpy.typing import NDArray
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import Weights
from handrail.engine.blocks import BLOCK_TOKENS, Span, blocks_for
from handrail.engine.ops import _kernels
from handrail.engine.ops.interface import (
    Activation,
    Attention,
    AttentionLayer,
    Heads,
    LayerNorm,
    Linear,
    LowRankPart,
    Prologue,
    RmsNorm,
    Role,
    RowUpdate,
)
from handrail.engine.ops.matrices import Matrix, stack_matrices
from handrail.engine.ops.packing import PANEL, pack, pack_update
from handrail.engine.ops.quantise import choose_storage

_Array = NDArray[Any]
_MAX_HEAD_SIZE = 256
_ENDLESS_WINDOW = 2**62


class NativeLinear:
    def __init__(self, kernel: Callable[..., None], inputs: int, outputs: int) -> None:
        self._kernel = kernel
        self._inputs = inputs
        self._outputs = outputs

    def __call__(
        self, rows: Tensor, residual: Tensor | None = None, updates: Sequence[RowUpdate] = ()
    ) -> Tensor:
        result = torch.empty(rows.shape[0], self._outputs, dtype=torch.float32)
        self._kernel(
            rows.numpy(), None if residual is None else residual.numpy(), result.numpy(), tuple(updates)
        )
        return result

    def prepare_update(self, parts: Sequence[LowRankPart]) -> object:
        # A memoryview hands out its buffer much sooner than an array does.
        return tuple(tensor.numpy().data for tensor in pack_update(parts, self._inputs))


class NativeOps:
    def __init__(self, weights: Weights, instruction_set: str, threads: int) -> None:
        self.weights = weights
        self.description = f"native ({instruction_set}, {threads} thread{'s' if threads > 1 else ''})"
        self._processor = (_kernels.instruction_sets().index(instruction_set), threads)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", torch.float32)

    def token_bytes(self, heads: Heads) -> int:
        return 2 * heads.kv_count * heads.size * torch.float32.itemsize

    def linear(
        self, weight: Matrix, bias: Tensor | None = None, prologue: Prologue = None, role: Role = Role.DECODER
    ) -> Linear:
        outputs, inputs = weight.shape
        packed = pack(weight, choose_storage(weight, self.weights, role))
        levels = None if packed.levels is None else packed.levels.numpy()
        matrix = (packed.format, inputs, outputs, packed.data.numpy(), levels)
        offsets = None if bias is None else _floats(bias)
        kernel = _bind(_kernels.linear, *self._processor, *matrix, offsets, *_describe(prologue))
        return NativeLinear(kernel, inputs, outputs)

    def joint_linear(
        self, weights: Sequence[Matrix], bias: Tensor | None, prologue: Prologue, role: Role
    ) -> Linear:
        return self.linear(stack_matrices(weights), bias, prologue, role)

    def kv_cache(self, heads: Heads, layers: Sequence[AttentionLayer], block_count: int) -> "NativeKvCache":
        if heads.size > _MAX_HEAD_SIZE:
            message = (
                f"Attention heads of size {heads.size} are not supported; the limit is {_MAX_HEAD_SIZE}."
            )
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
        kernel = partial(_kernels.attention, *self._processor, heads.query_count, heads.kv_count, heads.size)
        return NativeKvCache(kernel, heads, layers, block_count)

    def attend_all(self, heads: Heads, qkv: Tensor) -> Tensor:
        blocks = range(blocks_for(len(qkv)))
        cache = self.kv_cache(heads, [AttentionLayer()], len(blocks))
        return cache.attention([Span(0, len(qkv), blocks)], None, causal=False)(0, qkv)


class NativeKvCache:
    def __init__(
        self, kernel: Callable[..., None], heads: Heads, layers: Sequence[AttentionLayer], block_count: int
    ) -> None:
        self._kernel = kernel
        self._width = heads.query_count * heads.size
        blocks = (len(layers), block_count, heads.kv_count)
        keys = torch.empty(*blocks, heads.size, BLOCK_TOKENS, dtype=torch.float32).numpy()
        values = torch.empty(
            *blocks, BLOCK_TOKENS, heads.size + -heads.size % PANEL, dtype=torch.float32
        ).numpy()
        self._layers = [(keys[at], values[at], *_describe_layer(layer)) for at, layer in enumerate(layers)]

    def attention(self, spans: Sequence[Span], rotary: Tensor | None, *, causal: bool = True) -> Attention:
        first_rows = accumulate((span.length for span in spans), initial=0)
        first_blocks = accumulate((len(span.blocks) for span in spans), initial=0)
        layout = [(next(first_rows), span.length, span.start, next(first_blocks)) for span in spans]
        table = [block for span in spans for block in span.blocks]
        angles = None if rotary is None else rotary.numpy()
        kernel = partial(self._kernel, causal, np.array(layout, np.int32), np.array(table, np.int32), angles)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            result = torch.empty(qkv.shape[0], self._width, dtype=torch.float32)
            kernel(*self._layers[layer], qkv.numpy(), result.numpy())
            return result

        return attend


def _bind(kernel: Callable[..., None], *arguments: object) -> Callable[..., None]:
    """mypy misreads unpacked tuples in a direct call of `partial`."""
    return partial(kernel, *arguments)


def _floats(vector: Tensor) -> _Array:
    return vector.detach().to("cpu", torch.float32).contiguous().numpy()


def _describe(prologue: Prologue) -> tuple[int, float, _Array | None, _Array | None]:
    """The number of the `Prologue` in kernels/kernels.h, then the norm's epsilon, weight and bias."""
    match prologue:
        case None:
            return 0, 0.0, None, None
        case RmsNorm(weight, epsilon):
            return 1, epsilon, _floats(weight), None
        case LayerNorm(weight, bias, epsilon):
            return 2, epsilon, _floats(weight), _floats(bias)
        case Activation.GELU_TANH:
            return 3, 0.0, None, None
        case Activation.SILU_GATE:
            return 4, 0.0, None, None
        case Activation.GELU:
            return 5, 0.0, None, None
        case Activation.QUICK_GELU:
            return 6, 0.0, None, None


def _describe_layer(layer: AttentionLayer) -> list[object]:
    """The window, then the weight and epsilon of the queries' norm and of the keys'."""
    described: list[object] = [_ENDLESS_WINDOW if layer.window is None else layer.window]
    for norm in (layer.query_norm, layer.key_norm):
        described += (None, 0.0) if norm is None else (_floats(norm.weight), norm.epsilon)
    return described
