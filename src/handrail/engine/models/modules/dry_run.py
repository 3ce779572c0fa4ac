"""Stand-ins for a model's weights and products, which take no memory and almost no time.

What the proof asks is a property of the code. On these it is asked before any matrix is read, and in float32
on the CPU whatever the model will run in, so that rounding can neither hide a fault nor pass for one.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from zlib import crc32

import torch
from torch import Tensor

from handrail.core.specs import Weights
from handrail.engine.checkpoint_files import LazyTensors, reader_of
from handrail.engine.models.checkpoint import LayerInventory, WeightScope
from handrail.engine.ops.interface import Experts, LazyExperts, LazyMatrices, RowUpdate
from handrail.engine.ops.reference import TorchOps

# With gains of one, attention that is not scaled is so sharp that rounding grows from layer to layer.
_GAIN, _HEAD_GAIN = 0.5, 0.3  # of a product; of a norm over heads
_HEAD_NORM = re.compile(r"\b(q|k|query|key)_?(layer_?)?norm")


def stand_in(model: Any, root: WeightScope) -> WeightScope:
    """For the weights that `root` has. Integers, such as those of a hash, are the checkpoint's own."""
    readers = {
        name: partial(_invent, name, empty.shape)
        if empty.is_floating_point()
        else reader_of(root.tensors, name)
        for name, empty in model.state_dict().items()
        if name in root.tensors
    }
    return WeightScope(LazyTensors(readers), DryOps(Weights.EXACT), LayerInventory())


def invent_tensors(model: Any) -> LazyTensors:
    """A whole checkpoint for a model on the meta device."""
    return LazyTensors(
        {
            name: partial(_invent, name, empty.shape)
            if empty.is_floating_point()
            else partial(torch.ones_like, empty, device="cpu")
            for name, empty in model.state_dict().items()
        }
    )


def _invent(name: str, shape: torch.Size) -> Tensor:
    if shape.numel() == 1:
        return torch.ones(shape)
    noise = _noise(name, sum(shape))
    if len(shape) > 1:  # each row is the one before, shifted
        return noise.mul(shape[-1] ** -0.5).as_strided(shape, [1] * len(shape))
    return (0.1 * noise + (not name.endswith("bias"))) * (_HEAD_GAIN if _HEAD_NORM.search(name) else 1)


def _noise(name: str, count: int) -> Tensor:
    return torch.randn(count, generator=torch.Generator().manual_seed(crc32(name.encode())))


class _DryLinear:
    """An output is one input with a sign, plus the mean of all: a change in any reaches every output."""

    def __init__(self, name: str, inputs: int, outputs: int) -> None:
        self._signs = _noise(name, outputs).sign().to(torch.int8)
        self._first = crc32(name.encode()) % inputs
        self._repeats = -(-(self._first + outputs) // inputs)

    def __call__(
        self, rows: Tensor, residual: Tensor | None = None, updates: Sequence[RowUpdate] = ()
    ) -> Tensor:
        taken = rows.repeat(1, self._repeats).narrow(1, self._first, len(self._signs))
        return torch.addcmul(rows.mean(1, keepdim=True), taken, self._signs.float()).mul_(_GAIN)


@dataclass(frozen=True, slots=True)
class DryOps(TorchOps):
    routes: list[Tensor] = field(default_factory=list)  # for each call of experts, those that its rows chose

    def joint_linear(self, lazy: LazyMatrices, *_: Any) -> Any:
        return _DryLinear(lazy.name, lazy.inputs, lazy.outputs)

    def experts(self, up: LazyExperts, activation: Any, down: LazyExperts, norm: Any = None) -> Experts:
        """All are alike, so that a tie between two changes nothing. Only `routes` shows the choice."""
        product = _DryLinear(up.name, up.inputs, down.outputs)

        def run(rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
            self.routes.append(chosen.sort().values)
            return product(rows) * shares.sum(1, keepdim=True).tanh()

        return run
