"""The operations in plain torch: what the kernels are tested against, and what runs without them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from handrail.core.specs import Weights
from handrail.engine.blocks import BLOCK_TOKENS, Span
from handrail.engine.ops.interface import (
    Activation,
    Attention,
    AttentionLayer,
    Heads,
    LayerNorm,
    LowRankPart,
    Prologue,
    RmsNorm,
    Role,
    RowUpdate,
)
from handrail.engine.ops.matrices import Matrix, as_floats
from handrail.engine.ops.quantise import Int8Matrix, quantise


@dataclass(frozen=True, slots=True)
class TorchLinear:
    weight: Tensor | Int8Matrix
    bias: Tensor | None
    prologue: Prologue

    def __call__(
        self, rows: Tensor, residual: Tensor | None = None, updates: Sequence[RowUpdate] = ()
    ) -> Tensor:
        rows = apply_prologue(self.prologue, rows)
        weight = self.weight.restore(rows.shape[1]) if isinstance(self.weight, Int8Matrix) else self.weight
        result = functional.linear(rows, weight, self.bias)
        for update in updates:
            assert isinstance(update.low_rank, tuple)
            chosen = slice(update.first_row, update.end_row)
            for part in update.low_rank:
                outputs = slice(part.first_output, part.first_output + len(part.up))
                result[chosen, outputs] += rows[chosen] @ part.down.T @ part.up.T
        return result if residual is None else result.add_(residual)

    def prepare_update(self, parts: Sequence[LowRankPart]) -> object:
        return tuple(parts)


class TorchKvCache:
    def __init__(self, heads: Heads, layers: Sequence[AttentionLayer], block_count: int) -> None:
        self._heads = heads
        self._layers = layers
        shape = (len(layers), block_count * BLOCK_TOKENS, heads.kv_count, heads.size)
        self._keys, self._values = torch.empty(shape), torch.empty(shape)

    def attention(self, spans: Sequence[Span], rotary: Tensor) -> Attention:
        lengths = [span.length for span in spans]
        slots = [_slots(span) for span in spans]
        new_slots = torch.cat([own[span.start :] for own, span in zip(slots, spans, strict=True)])
        masks = {
            window: [_mask(span, window) for span in spans] for window in {one.window for one in self._layers}
        }

        def attend(layer: int, qkv: Tensor) -> Tensor:
            queries, new_keys, new_values = _split_heads(self._heads, qkv)
            own = self._layers[layer]
            queries, new_keys = (
                apply_prologue(own.query_norm, queries),
                apply_prologue(own.key_norm, new_keys),
            )
            keys, values = self._keys[layer], self._values[layer]
            keys[new_slots], values[new_slots] = _rotate(new_keys, rotary), new_values
            sequences = zip(_rotate(queries, rotary).split(lengths), slots, masks[own.window], strict=True)
            return torch.cat([_attend(own, keys[seen], values[seen], mask) for own, seen, mask in sequences])

        return attend


@dataclass(frozen=True, slots=True)
class TorchOps:
    weights: Weights
    description: str = "torch"

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.float()

    def token_bytes(self, heads: Heads) -> int:
        return 2 * heads.kv_count * heads.size * torch.float32.itemsize

    def linear(
        self, weight: Matrix, bias: Tensor | None = None, prologue: Prologue = None, role: Role = Role.DECODER
    ) -> TorchLinear:
        weight = as_floats(weight)
        stored = quantise(weight) if self.weights is Weights.INT8 else weight.float()
        return TorchLinear(stored, None if bias is None else bias.float(), prologue)

    def kv_cache(self, heads: Heads, layers: Sequence[AttentionLayer], block_count: int) -> TorchKvCache:
        return TorchKvCache(heads, layers, block_count)

    def attend_all(self, heads: Heads, qkv: Tensor) -> Tensor:
        return _attend(*_split_heads(heads, qkv), mask=None)


def apply_prologue(prologue: Prologue, rows: Tensor) -> Tensor:
    match prologue:
        case RmsNorm(weight, epsilon):
            return functional.rms_norm(rows, weight.shape, weight, epsilon)
        case LayerNorm(weight, bias, epsilon):
            return functional.layer_norm(rows, weight.shape, weight, bias, epsilon)
        case Activation.GELU:
            return functional.gelu(rows)
        case Activation.QUICK_GELU:
            return rows * torch.sigmoid(1.702 * rows)
        case Activation.GELU_TANH:
            return functional.gelu(rows, approximate="tanh")
        case Activation.SILU_GATE:
            gate, gated = rows.chunk(2, dim=1)
            return functional.silu(gate) * gated
        case None:
            return rows


def _slots(span: Span) -> Tensor:
    """Where each of the sequence's tokens, up to the span's end, lies in a layer of the cache."""
    starts = torch.tensor(span.blocks)[:, None] * BLOCK_TOKENS
    return (starts + torch.arange(BLOCK_TOKENS)).flatten()[: span.end]


def _mask(span: Span, window: int | None) -> Tensor:
    seen = torch.ones(span.length, span.end, dtype=torch.bool).tril(span.start)
    return seen if window is None else seen.triu(span.start - window + 1)


def _split_heads(heads: Heads, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    counts = [heads.query_count, heads.kv_count, heads.kv_count]
    queries, keys, values = qkv.unflatten(1, (-1, heads.size)).split(counts, dim=1)
    return queries, keys, values  # each [rows, heads, size]


def _rotate(vectors: Tensor, rotary: Tensor) -> Tensor:
    cosines, sines = rotary[:, None].chunk(2, dim=2)
    first, second = vectors.chunk(2, dim=2)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=2)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    queries, keys, values = (vectors.transpose(0, 1)[None] for vectors in (queries, keys, values))
    mixed = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)
