"""The layers of an encoder or a decoder, as tasks for the CPU kernels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from torch import Tensor

from handrail.engine.models.lowering.program import encode_norm
from handrail.engine.models.lowering.stages import RowStage
from handrail.engine.ops.interface import AttentionLayer, Heads, LayerNorm, Linear
from handrail.engine.ops.native_linear import NativeLinear
from handrail.engine.ops.native_tasks import Task

FLOAT_BYTES = 4

Embed = Callable[[Tensor, int], Tensor]  # [sequences, ...] from a position on -> [rows, width]


class Sublayer(NamedTuple):
    """hidden = norm(hidden + second(first(hidden))), with attention between the two unless it is an MLP."""

    first: NativeLinear
    second: NativeLinear
    norm: RowStage | None  # one that comes first is the prologue of `first`

    @classmethod
    def of(cls, first: Linear, second: Linear, norm: LayerNorm | None = None) -> "Sublayer":
        return cls(cast(NativeLinear, first), cast(NativeLinear, second), encode_norm(norm) if norm else None)

    def describe(
        self, hidden: memoryview, inner: memoryview, attention: Iterable[Task], mixed: memoryview
    ) -> Iterator[Task]:
        """hidden: [rows, width], changed in place. `attention` takes `inner` to `mixed`."""
        yield self.first.describe(hidden, None, inner, ())
        yield from attention
        yield self.second.describe(mixed, hidden, hidden, ())
        if self.norm:
            yield self.norm.describe(len(hidden), hidden)


@dataclass(frozen=True, slots=True)
class SublayerStack:
    embed: Embed
    layers: Sequence[Sequence[Sublayer]]  # self-attention, a decoder's cross-attention, and the MLP
    heads: Heads
    attention: AttentionLayer  # the self-attention of every layer

    def count_bytes(self, rows: int) -> list[int]:
        """Of queries with keys and values, of attention's results, and of the MLP's inner rows."""
        own, *_, mlp = self.layers[0]
        return [
            rows * width * FLOAT_BYTES for width in (own.first.outputs, own.second.inputs, mlp.first.outputs)
        ]
