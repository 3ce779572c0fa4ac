"""The few coarse operations that every model is written in. Activations are contiguous float32 rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from torch import Tensor

from handrail.core.specs import Weights
from handrail.engine.blocks import Span


@dataclass(frozen=True, slots=True)
class RmsNorm:
    weight: Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    epsilon: float


class Activation(Enum):
    GELU_TANH = "gelu_tanh"
    SILU_GATE = "silu_gate"  # a row is a gate followed by what it multiplies, so it halves in width


Prologue = RmsNorm | LayerNorm | Activation | None


@dataclass(frozen=True, slots=True)
class Heads:
    query_count: int
    kv_count: int
    size: int


class Linear(Protocol):
    def __call__(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        """prologue(rows) @ weight.T + bias + residual"""


class Attention(Protocol):
    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        """Store the rows' keys and values, and attend causally. Shapes are those of `Ops.attend_all`."""


class KvCache(Protocol):
    def attention(self, spans: Sequence[Span], rotary: Tensor) -> Attention:
        """For one step, whose rows are the spans in order. rotary: [rows, size], cosines and then sines."""


class Ops(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def weights(self) -> Weights:
        """How `linear` stores a matrix; never AUTO."""

    def linear(self, weight: Tensor, bias: Tensor | None = None, prologue: Prologue = None) -> Linear:
        """weight: [outputs, inputs], of any floating type."""

    def kv_cache(self, heads: Heads, layers: int, block_count: int) -> KvCache:
        """Its memory is reserved but not touched until a block is used."""

    def attend_all(self, heads: Heads, qkv: Tensor) -> Tensor:
        """Every row sees every row: [rows, (queries + 2 * kv) * size] -> [rows, queries * size]."""
