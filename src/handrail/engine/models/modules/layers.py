"""What takes the place of a model's matrices in its tree of modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from handrail.engine.models.modules.step import step_of
from handrail.engine.models.projection import Projection


class HeldWeight:
    """A matrix that the engine holds in its own way. Models ask for its type; other uses fail the load."""

    def __init__(
        self, shape: torch.Size, like: Tensor, look_up: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """look_up: for embeddings, from indices to their rows."""
        self.shape, self.dtype, self.device = shape, like.dtype, like.device
        self._look_up = look_up

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.embedding or args[1]._look_up is None or (kwargs or {}).get("max_norm"):
            return NotImplemented
        return args[1]._look_up(args[0])


def hold_weight(module: nn.Module, weight: HeldWeight) -> None:
    del module.weight
    vars(module)["weight"] = weight


class PackedLinear(nn.Module):
    def __init__(self, projection: Projection, like: Tensor) -> None:
        super().__init__()
        self.projection = projection
        self.in_features, self.out_features = projection.inputs, sum(map(len, projection.outputs.values()))
        self.weight = HeldWeight(torch.Size((self.out_features, self.in_features)), like)

    def forward(self, hidden: Tensor) -> Tensor:
        step, linear = step_of(self), self.projection.linear
        rows = hidden.reshape(-1, self.in_features).to(self.weight.dtype).contiguous()
        if (updates := step.updates.get(linear, ())) and len(rows) != len(step.batch.tokens):
            raise RuntimeError(
                f"An adapter changes {min(self.projection.outputs)}, whose rows are not tokens."
            )
        return linear(rows, None, updates).view(*hidden.shape[:-1], self.out_features).to(hidden.dtype)
