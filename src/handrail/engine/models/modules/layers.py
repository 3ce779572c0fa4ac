"""What takes the place of a model's matrices in its tree of modules."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from handrail.engine.models.modules.step import step_of
from handrail.engine.models.projection import Projection

_RowFunction = Callable[[Tensor], Tensor]
_SMALL_NUMBERS = 2**23  # routers are below this


class HeldWeight:
    """A matrix that the engine holds in its own way, for code that takes it for a tensor.

    Look-ups and products go to the engine. Any other use gets a copy in floats, or else fails the load.
    """

    is_meta = requires_grad = False

    def __init__(
        self,
        shape: torch.Size,
        like: Tensor,
        look_up: _RowFunction | None = None,
        multiply: _RowFunction | None = None,
        read: Callable[[], Tensor] | None = None,
    ) -> None:
        """look_up: from indices to their rows. multiply: by its transpose. read: gives the copy."""
        self.shape, self.ndim, self.dtype, self.device = shape, len(shape), like.dtype, like.device
        self._look_up, self._multiply, self._read = look_up, multiply, read

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, weight = kwargs or {}, args[1] if len(args) > 1 else None
        if isinstance(weight, HeldWeight):
            if function is functional.embedding and weight._look_up and not kwargs.get("max_norm"):
                return weight._look_up(args[0])
            if function is functional.linear and weight._multiply:
                bias = args[2] if len(args) > 2 else kwargs.get("bias")
                return weight._multiply(args[0]) if bias is None else weight._multiply(args[0]) + bias
        return function(*(one._floats if isinstance(one, HeldWeight) else one for one in args), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "T" and self._multiply:
            return _Transposed(self._multiply)
        # A product has the type of its rows. A small matrix that is cast wants the precision, and gets it.
        if name in ("to", "type", "float") and not (self._read and self.shape.numel() < _SMALL_NUMBERS):
            return lambda *_, **__: self
        # A change in place would not reach the engine's matrix.
        if "_" in (name[0], name[-1]) or name == "data" or not self._read or not hasattr(Tensor, name):
            raise AttributeError(f"a packed matrix has no '{name}'")
        return getattr(self._floats, name)

    def __getitem__(self, index: Any) -> Tensor:
        return self._look_up(index) if self._look_up else self._floats[index]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self._floats @ other

    @cached_property
    def _floats(self) -> Tensor:
        if self._read is None:
            raise TypeError("it computes with a packed matrix itself")
        return self._read().to(self.device, self.dtype)


class _Transposed(NamedTuple):
    multiply: _RowFunction

    def __rmatmul__(self, rows: Tensor) -> Tensor:
        return self.multiply(rows)


def hold_weight(module: nn.Module, weight: HeldWeight) -> None:
    del module.weight
    vars(module)["weight"] = weight


class PackedLinear(nn.Module):
    def __init__(
        self,
        projection: Projection,
        like: Tensor,
        bias: Tensor | None = None,
        read: Callable[[], Tensor] | None = None,
    ) -> None:
        """bias, read: for code that reaches into the layer. The projection adds its own bias."""
        super().__init__()
        self.projection, self.bias = projection, bias
        self.in_features, self.out_features = projection.inputs, sum(map(len, projection.outputs.values()))
        self.weight = HeldWeight(torch.Size((self.out_features, self.in_features)), like, read=read)

    def forward(self, hidden: Tensor) -> Tensor:
        return multiply_rows(self, self.projection, hidden)


def multiply_rows(layer: Any, projection: Projection, hidden: Tensor) -> Tensor:
    step, linear = step_of(layer), projection.linear
    rows = hidden.reshape(-1, projection.inputs).to(layer.weight.dtype).contiguous()
    if (updates := step.updates.get(linear, ())) and len(rows) != len(step.batch.tokens):
        raise RuntimeError(f"An adapter changes {min(projection.outputs)}, whose rows are not tokens.")
    product = step.call(linear, rows, None, updates)
    return product.view(*hidden.shape[:-1], layer.weight.shape[0]).to(hidden.dtype)
