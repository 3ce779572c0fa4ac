"""The arguments with which a model calls a layer: some have a row for each token, the rest are fixed."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from handrail.engine.encoders.attention import DistanceBias, PaddedMask
from handrail.engine.models.lowering.graph import LoweringError

# They reach attention through `**kwargs`, and would change it.
_ALWAYS_FIXED = ("is_causal", "position_bias")
Place = tuple[str, int | None]  # an argument's name, and an index if it is a tuple


@dataclass(frozen=True, slots=True)
class LayerCall:
    """A later call may be computed as the traced one was only if it has the same fixed arguments."""

    names: Sequence[str]  # of the positional ones; the first is that of the hidden states
    fixed: Mapping[str, object]
    rest: Sequence[Any] | None  # what follows the hidden states, if the layer returns a tuple

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        arguments = dict(zip(self.names, args, strict=False), **kwargs)
        for name, wanted in self.fixed.items():
            if _outline(name, arguments.get(name)) != wanted:
                raise LoweringError(f"was not traced with such a '{name}'")
        return arguments

    def answer(self, hidden: object) -> object:
        return hidden if self.rest is None else (hidden, *self.rest)


def name_arguments(layer: Any) -> list[str]:
    parameters = inspect.signature(layer.forward).parameters.values()
    return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]


def describe_call(names: Sequence[str], arguments: Mapping[str, Any], result: Any) -> LayerCall:
    """Tensors that only `**kwargs` takes may come and go, unless the trace has read them."""
    others = [name for name, one in arguments.items() if one is not None and not isinstance(one, Tensor)]
    fixed = {name: _outline(name, arguments.get(name)) for name in {*names[1:], *others, *_ALWAYS_FIXED}}
    fixed.pop("return_dict", None)
    rest = None if isinstance(result, Tensor) else result[1:]
    if not all(isinstance(one, DistanceBias | None) for one in rest or ()):
        raise LoweringError("has layers that return more than hidden states")
    return LayerCall(names, fixed, rest)


def list_tensors(arguments: Mapping[str, Any]) -> Iterator[tuple[Place, Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            yield (name, None), value
        elif isinstance(value, tuple):
            yield from (((name, at), one) for at, one in enumerate(value) if isinstance(one, Tensor))


def _outline(name: str, value: object) -> object:
    if isinstance(value, Tensor):
        return Tensor, value.shape[2:]
    if isinstance(value, tuple):
        return tuple(_outline(name, one) for one in value)
    if isinstance(value, PaddedMask):
        return PaddedMask
    return None if value is False and name != "is_causal" else value
