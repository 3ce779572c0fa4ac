"""A model's config and weights, read with errors that name what is wrong."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.models.projection import NamedNorm, PlainWeight, Projection
from handrail.engine.models.quantised import read_matrix
from handrail.engine.ops.interface import Activation, LazyMatrices, Matrix, Ops, Role
from handrail.targets.weight_sizes import SENSITIVE_END

Config = Mapping[str, Any]  # config.json, with transformers' defaults filled in
_Prologue = NamedNorm | Activation | None


def unsupported(option: str, value: object) -> HandrailError:
    message = f"The engine does not implement this model's {option} ({value!r})."
    return HandrailError(message, ErrorCode.UNSUPPORTED)


def require(config: Config, **implemented: object) -> None:
    """Refuse a config that asks for anything but these values, rather than compute something else."""
    for option, value in implemented.items():
        if config.get(option) not in (None, value):
            raise unsupported(option, config[option])


@dataclass(frozen=True, slots=True)
class LayerInventory:
    """What became of a checkpoint's layers. An adapter is matched against it."""

    projections: dict[str, Projection] = field(default_factory=dict)  # by each of their layers' names
    norms: set[str] = field(default_factory=set)  # the layers that are their prologues
    # Linear layers with more weights than a matrix and a bias. PEFT's update comes after their own code.
    extended: set[str] = field(default_factory=set)
    plain: dict[str, Role] = field(default_factory=dict)  # the other weights that an adapter may replace
    transposed: set[str] = field(default_factory=set)  # weights that files hold as [inputs, outputs]
    routed: dict[str, int] = field(default_factory=dict)  # how many of experts' weights a token uses
    unused_prefixes: list[str] = field(default_factory=list)  # of layers that no result depends on

    def is_unused(self, layer: str) -> bool:
        return layer.startswith(tuple(self.unused_prefixes))

    def takes_updates(self, layer: str) -> bool:
        return layer in self.projections and layer not in self.extended

    def is_adaptable(self, weight: str) -> bool:
        layer = weight.rpartition(".")[0]
        return weight in self.plain or self.takes_updates(layer) or layer in self.norms


@dataclass(frozen=True, slots=True)
class WeightScope:
    """The weights under one prefix. The mapping may be lazy: a tensor is read when it is needed."""

    tensors: Mapping[str, Tensor]
    ops: Ops
    inventory: LayerInventory
    role: Role = Role.DECODER
    prefix: str = ""

    def __truediv__(self, name: str) -> "WeightScope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self.read_matrix(name, *shape)
        if not isinstance(tensor, Tensor):
            raise unsupported("quantised weight", self.prefix + name)
        return tensor

    def vector(self, name: str, size: int) -> Tensor:
        return self.read(name, size).float()

    def plain(self, name: str, *shape: int) -> PlainWeight:
        self.inventory.plain[self.prefix + name] = self.role
        return PlainWeight(self.prefix + name, self.ops.place(self.read(name, *shape)))

    def project_patches(self, name: str, outputs: int, *patch: int, bias: bool) -> Projection:
        """A convolution whose stride is its size is a linear layer over each patch."""
        kernel = self.read(f"{name}.weight", outputs, *patch).flatten(1)
        biases = self.vector(f"{name}.bias", outputs).clone() if bias else None  # it may be a file's view
        return self.register(lambda: [kernel], kernel.shape[1], biases, None, {name: outputs})

    def project(self, inputs: int, prologue: _Prologue = None, *, bias: bool, **outputs: int) -> Projection:
        """`outputs` names linear layers over the same input, and gives the size of each."""

        def read() -> list[Matrix]:
            return [self.read_matrix(f"{name}.weight", size, inputs) for name, size in outputs.items()]

        biases = (
            torch.cat([self.vector(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None
        )
        return self.register(read, inputs, biases, prologue, outputs)

    def output_layer(self, name: str, embeddings: Tensor, prologue: _Prologue, *, tied: bool) -> Projection:
        own = replace(self, role=Role.OUTPUT)
        vocabulary_size, width = embeddings.shape
        # As in transformers, an output layer that the checkpoint holds is used whatever the config says.
        if tied and f"{name}.weight" not in self.tensors:
            return own.register(lambda: [embeddings], width, None, prologue, {name: vocabulary_size})
        return own.project(width, prologue, bias=False, **{name: vocabulary_size})

    def leave_unused(self, name: str) -> None:
        self.inventory.unused_prefixes.append(f"{self.prefix}{name}.")

    def register(
        self,
        read: Callable[[], list[Matrix]],
        inputs: int,
        bias: Tensor | None,
        prologue: _Prologue,
        sizes: dict[str, int],
    ) -> Projection:
        ends = zip(sizes.items(), accumulate(sizes.values()), strict=True)
        outputs = {self.prefix + name: range(end - size, end) for (name, size), end in ends}
        norm, applied = (prologue, prologue.norm) if isinstance(prologue, NamedNorm) else (None, prologue)
        lazy = LazyMatrices(str(outputs), sum(sizes.values()), inputs, read, is_fittable=True)
        is_sensitive = self.role is Role.DECODER and any(map(self._is_sensitive, outputs))
        role = Role.SENSITIVE if is_sensitive else self.role
        projection = Projection(self.ops.joint_linear(lazy, bias, applied, role), role, inputs, outputs, norm)
        if norm is not None:
            self.inventory.norms.add(norm.layer)
        self.inventory.projections.update(dict.fromkeys(outputs, projection))
        return projection

    def _is_sensitive(self, layer: str) -> bool:
        """Attention's values, the second product of the MLPs at either end, and all of the last MLP."""
        if not (parts := re.fullmatch(r"(.*layers\.)(\d+)(\.mlp\.(gate|up|gate_up|down)_proj)", layer)):
            return layer.endswith(".v_proj")
        index = int(parts[2])
        depth = next(at for at in count(index + 1) if f"{parts[1]}{at}{parts[3]}.weight" not in self.tensors)
        is_at_an_end = min(index, depth - 1 - index) < depth // SENSITIVE_END
        return is_at_an_end and (parts[4] == "down" or index == depth - 1)

    def read_matrix(self, name: str, *shape: int) -> Matrix:
        name = self.prefix + name
        if name not in self.tensors:
            raise HandrailError(f"The checkpoint has no weight '{name}'.")
        matrix = read_matrix(self.tensors, name)
        if tuple(matrix.shape) != shape:
            found = f"The weight '{name}' has the shape {list(matrix.shape)}"
            raise HandrailError(f"{found}, but the config asks for {list(shape)}.")
        if isinstance(matrix, Tensor) and not matrix.is_floating_point():
            raise HandrailError(f"The weight '{name}' is {matrix.dtype}, not a floating type.")
        return matrix
