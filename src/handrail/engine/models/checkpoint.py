"""A model's config and weights, read with errors that name what is wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError

Config = Mapping[str, Any]  # config.json, with transformers' defaults filled in


def require(config: Config, **implemented: object) -> None:
    """Refuse a config that asks for anything but these values, rather than compute something else."""
    for option, value in implemented.items():
        if config.get(option) not in (None, value):
            message = f"The engine does not implement this model's {option} ({config[option]!r})."
            raise HandrailError(message, ErrorCode.UNSUPPORTED)


@dataclass(frozen=True, slots=True)
class Parameters:
    """The weights under one prefix. The mapping may be lazy: a tensor is read when it is needed."""

    tensors: Mapping[str, Tensor]
    prefix: str = ""

    def __truediv__(self, name: str) -> "Parameters":
        return Parameters(self.tensors, f"{self.prefix}{name}.")

    def read(self, name: str, *shape: int) -> Tensor:
        name = self.prefix + name
        try:
            tensor = self.tensors[name]
        except KeyError:
            raise HandrailError(f"The checkpoint has no weight '{name}'.") from None
        if tensor.shape != shape:
            found = f"The weight '{name}' has the shape {list(tensor.shape)}"
            raise HandrailError(f"{found}, but the config asks for {list(shape)}.")
        if not tensor.is_floating_point():
            raise HandrailError(f"The weight '{name}' is {tensor.dtype}, not a floating type.")
        return tensor

    def vector(self, name: str, size: int) -> Tensor:
        return self.read(name, size).float()

    def stack(self, inputs: int, *, bias: bool, **outputs: int) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of one or more linear layers over the same input, as one layer."""
        weight = torch.cat([self.read(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        if not bias:
            return weight, None
        return weight, torch.cat([self.read(f"{name}.bias", size) for name, size in outputs.items()])
