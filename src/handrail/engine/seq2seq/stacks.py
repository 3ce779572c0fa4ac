"""The layers of an encoder or a decoder, as tasks for the CPU kernels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from handrail.engine.models.lowering.graph import Operation
from handrail.engine.ops.interface import AttentionLayer, Heads, LayerNorm, Linear
from handrail.engine.ops.native import NativeLinear

FLOAT_BYTES = 4
_CONSTANTS, _ROW_TASK = 1, 4  # as in kernels/kernels.h

Embed = Callable[[Tensor, int], Tensor]  # [sequences, ...] from a position on -> [rows, width]


class Sublayer(NamedTuple):
    """hidden = norm(hidden + second(first(hidden))), with attention between the two unless it is an MLP."""

    first: NativeLinear
    second: NativeLinear
    norm: tuple[object, ...] | None  # as a row task's code. One that comes first is the prologue of `first`.

    @classmethod
    def of(cls, first: Linear, second: Linear, norm: LayerNorm | None = None) -> "Sublayer":
        task = None
        if norm:
            constants = torch.cat([norm.weight, norm.bias, torch.tensor([norm.epsilon])]).numpy()
            row = (0, len(norm.weight), 0, len(norm.weight))
            code = np.array([Operation.NORMALISE, *row, *row, _CONSTANTS, 0, 0, len(constants)], np.int32)
            task = code.data, constants.data, 0
        return cls(cast(NativeLinear, first), cast(NativeLinear, second), task)

    def describe(
        self, hidden: memoryview, inner: memoryview, attention: Iterable[Any], mixed: memoryview
    ) -> Iterator[Any]:
        """hidden: [rows, width], changed in place. `attention` takes `inner` to `mixed`."""
        yield self.first.describe(hidden, None, inner, ())
        yield from attention
        yield self.second.describe(mixed, hidden, hidden, ())
        if self.norm:
            yield _ROW_TASK, (*self.norm, len(hidden), hidden)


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
