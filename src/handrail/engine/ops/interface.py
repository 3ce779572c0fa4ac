"""The few coarse operations that every model is written in.

Activations are contiguous rows, of the type and on the device that `Ops.place` gives.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from handrail.core.specs import Weights
from handrail.engine.blocks import Span
from handrail.engine.ops.matrices import Matrix as Matrix
from handrail.engine.ops.recurrence import Recurrence

CAPTURED_ROWS = 256  # a GPU runs all the layers for up to so many rows as one graph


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
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    QUICK_GELU = "quick_gelu"
    SILU_GATE = "silu_gate"  # a row is a gate followed by what it multiplies, so it halves in width
    GELU_TANH_GATE = "gelu_tanh_gate"  # likewise
    RELU = "relu"
    SILU = "silu"

    @property
    def is_gated(self) -> bool:
        return self.value.endswith("_gate")


Norm = RmsNorm | LayerNorm
Prologue = Norm | Activation | None


@dataclass(frozen=True, slots=True)
class Heads:
    query_count: int
    kv_count: int
    size: int


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    """What may differ from one layer's attention to the next."""

    window: int | None = None  # a query sees so many keys at most, its own included
    query_norm: RmsNorm | None = None  # over each head, before the rotation
    key_norm: RmsNorm | None = None
    _: KW_ONLY
    scale: float | None = None  # of the scores; None: one over the root of a head's size
    soft_cap: float | None = None  # a scaled score becomes soft_cap * tanh(score / soft_cap)
    sinks: Tensor | None = None  # [query heads]: a score that joins each softmax, and has no value
    # Only the CPU kernels have these two.
    lookahead: int | None = None  # unless it is causal, a query sees so many later keys at most
    distance_bias: Tensor | None = None  # [query heads, odd]: added to a score, by key less query, clamped


# By index, the layers in which adapters have their own norms over heads. Such a weight is [rows, size].
AdaptedLayers = Mapping[int, AttentionLayer] | None


class Role(Enum):
    """What a matrix is for. Only a decoder's or encoder's layers are held in fewer than 8 bits."""

    DECODER = "decoder"
    # Of the decoder's, one whose errors cost most for its size; `nf4` gives it 8 bits.
    SENSITIVE = "sensitive"
    # An encoder's queries, keys and values. Without VNNI they cause half of int8's error, and get 16 bits.
    ENCODER_QKV = "encoder_qkv"
    OUTPUT = "output"
    VISION = "vision"
    ROUTER = "router"  # never rounded: it is small, and an error sends a token to another expert


@dataclass(frozen=True, slots=True)
class LowRankPart:
    """Adds `rows @ down.T @ up.T` to the outputs from `first_output` on. Both matrices are float32."""

    first_output: int
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs of this part, rank], with the adapter's scale multiplied in


class RowUpdate(NamedTuple):
    """A tuple, as a step makes hundreds and the kernels read them as they are."""

    low_rank: object  # from this layer's `prepare_update`
    first_row: int
    end_row: int


class LazyMatrices(NamedTuple):
    """A checkpoint's matrices over one input. They are read only if no cache has them."""

    name: str  # empty: no cache may keep them
    outputs: int
    inputs: int
    read: Callable[[], Sequence[Matrix]]
    is_fittable: bool = False  # every token passes through them, and `read` keeps nothing in memory


class Linear(Protocol):
    def __call__(
        self, rows: Tensor, residual: Tensor | None = None, updates: Sequence[RowUpdate] = ()
    ) -> Tensor:
        """prologue(rows) @ weight.T + bias + residual. Updates follow the prologue, and do not overlap."""

    def prepare_update(
        self, parts: Sequence[LowRankPart], affine: Tensor | None = None, norm: Norm | None = None
    ) -> object:
        """One adapter's change to this layer, in the form that is quickest to apply.

        affine: float32 [2, outputs]; factors for the product with the layer's own weight, then terms to add.
        norm: takes the place of the prologue, of which it has the kind and the epsilon.
        """


class LazyExperts(NamedTuple):
    """One matrix of each of a layer's experts. They are read only if no cache has them."""

    name: str  # empty: no cache may keep them
    experts: int
    outputs: int
    inputs: int
    read: Callable[[int], Matrix]
    borrow: Callable[[], Tensor]  # a view of all, [experts, outputs, inputs], where a live model has them
    bias: Tensor | None  # [experts, outputs]


ExpertActivation = Activation | Callable[[Tensor], Tensor]  # of each row by itself
ExpertNorm = Callable[[Tensor, Tensor], Tensor]  # takes the experts' results, and the expert of each


class Experts(Protocol):
    def __call__(self, rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """For each row, the sum over its experts of share * norm(down(activation(up(row)))).

        chosen: int64 [rows, choices]. shares: the same shape, of any floating type.
        """


class TransformerLayer(NamedTuple):
    """hidden += merge(attention(qkv(hidden))), and then hidden += down(up(hidden))."""

    qkv: Linear
    merge: Linear
    up: Linear
    down: Linear


Updates = Mapping[Linear, Sequence[RowUpdate]]


class Attention(Protocol):
    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        """Store the rows' keys and values, and attend.

        [rows, (queries + 2 * kv) * size] -> [rows, queries * size]
        """


# A step that is decided by tensors with a line for each row, attentions and updates. It gives such a tensor.
RowFunction = Callable[[Sequence[Tensor], Sequence[Attention], Updates], Tensor]


class KvCache(Protocol):
    def attention(
        self,
        spans: Sequence[Span],
        rotary: Tensor | None,
        adapted: AdaptedLayers = None,
        *,
        causal: bool = True,
    ) -> Attention:
        """For one step whose rows are the spans in order. Unless `causal`, a row sees to its span's end.

        rotary: [rows, size], cosines and then sines; None if the rows need no rotation. A span may read a
        block that another span of the same step fills.
        """


class Ops(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def weights(self) -> Weights:
        """How `linear` stores a matrix. AUTO stands for 16-bit integers."""

    @property
    def device(self) -> torch.device: ...

    @property
    def is_asynchronous(self) -> bool:
        """Operations return before they are done, and reading a result waits for them."""

    @property
    def is_batch_invariant(self) -> bool:
        """A row's result is the same to the last bit, whatever rows are computed with it."""

    def place(self, tensor: Tensor) -> Tensor:
        """On the device and in the type of activations."""

    def linear(
        self, weight: Matrix, bias: Tensor | None = None, prologue: Prologue = None, role: Role = Role.DECODER
    ) -> Linear:
        """weight: [outputs, inputs], of any floating type or in four bits. Arguments may be on any device."""

    def joint_linear(self, lazy: LazyMatrices, bias: Tensor | None, prologue: Prologue, role: Role) -> Linear:
        """One layer with the outputs of several matrices, in order."""

    def experts(
        self, up: LazyExperts, activation: ExpertActivation, down: LazyExperts, norm: ExpertNorm | None = None
    ) -> Experts:
        """A call reads only the experts in use. An activation or norm in torch is not batch invariant."""

    def cache_weights(self, root: Path, checkpoint: str, limit_bytes: int) -> None:
        """`joint_linear` may keep its work on disk. `checkpoint` changes whenever the weights do."""

    def finish_caching(self) -> None:
        """Waits until that is written."""

    def token_bytes(self, heads: Heads) -> int:
        """What one token takes in one layer of a KV cache."""

    def kv_cache(self, heads: Heads, layers: Sequence[AttentionLayer], block_count: int) -> KvCache:
        """On a CPU, its memory is reserved but not touched until a block is used."""

    def capture(
        self,
        run: RowFunction,
        inputs: Sequence[Tensor],
        attentions: Sequence[Attention],
        linears: Sequence[Linear],
        obstacle: str = "",
    ) -> RowFunction:
        """The same function, which a GPU may then replay as a graph for up to CAPTURED_ROWS rows.

        `inputs` and `attentions` are examples. `linears` are all that it computes with.
        obstacle: why it can have no graph, if that is known. A GPU logs it, and returns `run` itself.
        """

    def recurrence(self, spans: Sequence[Span]) -> Recurrence:
        """For one step whose rows are the spans in order. None may write a slot that another uses."""

    def full_attention(self, heads: Heads, row_count: int, tile_count: int = 1) -> Attention:
        """Each tile has `row_count` rows, which see all of one another, and nothing is kept."""

    def run_layers(
        self, layers: Sequence[TransformerLayer], hidden: Tensor, attend: Attention, updates: Updates
    ) -> Tensor:
        """One after another, and as one operation: the kernels return to Python only to pause."""
