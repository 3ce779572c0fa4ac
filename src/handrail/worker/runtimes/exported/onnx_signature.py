"""An ONNX graph's inputs and outputs: they complete a config, and a config is held against them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from handrail.core.errors import HandrailError
from handrail.worker.runtimes.exported.configs import Declared, fed_inputs, model_dims, read_outputs

_TENSOR = re.compile(r"(?:optional\()?tensor\((u?int(?:8|16|32|64)|bool|string|float|float16|double)\)\)?")
_FLOATS = {"float16": "FP16", "float": "FP32", "double": "FP64"}


@dataclass(frozen=True, slots=True)
class GraphTensor:
    onnx_type: str  # such as "tensor(float)"
    shape: list[int]  # -1 is any size; empty for a scalar, and also if the graph does not say
    names_batch: bool  # its first size has a name such as "batch_size"

    def data_type(self, subject: str) -> str:
        if not (known := _TENSOR.fullmatch(self.onnx_type)):
            raise HandrailError(f"{subject} is a {self.onnx_type} in the model, which cannot be served")
        return f"TYPE_{_FLOATS.get(known[1], known[1].upper())}"


class GraphSignature:
    def __init__(self, session: Any) -> None:
        self._inputs, self._outputs = _tensors(session.get_inputs()), _tensors(session.get_outputs())
        self._initializers = _tensors(session.get_overridable_initializers())

    def complete(self, config: dict[str, Any], default_max_batch_size: int) -> dict[str, Any]:
        """As on Triton, a config that has both inputs and outputs is left alone, with its scheduling."""
        if config["input"] and config["output"]:
            return config
        config, roles = dict(config), {"input": self._inputs, "output": self._outputs}
        # A free first size may count frames or nodes, and joining those would mix clients' data.
        is_batch = config["max_batch_size"] or all(
            one.names_batch for one in (*self._inputs.values(), *self._outputs.values())
        )
        if not config["max_batch_size"] and all(_may_batch(config[role], roles[role]) for role in roles):
            config["max_batch_size"] = default_max_batch_size
        if is_batch and config["max_batch_size"] > 1 and "sequence_batching" not in config:
            config.setdefault("dynamic_batching", {})
        taken = {"input": fed_inputs(config), "output": read_outputs(config)}  # by controls and states
        for role, tensors in roles.items():
            config[role] = config[role] or [
                _declare(role, name, tensor, has_rows=config["max_batch_size"] > 0)
                for name, tensor in tensors.items()
                if name not in taken[role]
            ]
        return config

    def check(self, config: dict[str, Any]) -> None:
        if not config["output"]:
            raise HandrailError(f"the config declares no output; the model's are: {', '.join(self._outputs)}")
        fed, max_rows = fed_inputs(config), config["max_batch_size"]
        for name, declared in fed.items():
            _check("input", name, declared, self._inputs | self._initializers, max_rows)
        for name, declared in read_outputs(config).items():
            _check("output", name, declared, self._outputs, max_rows)
        for name, tensor in self._inputs.items():
            if name not in fed and not tensor.onnx_type.startswith("optional"):
                raise HandrailError(f"the model needs the input '{name}', which the config lacks")

    def scalar_inputs(self, config: dict[str, Any]) -> set[str]:
        """A config cannot have empty dims, so it gives these one element."""
        tensors = self._inputs | self._initializers
        return {name for name in fed_inputs(config) if not tensors[name].shape}


def _tensors(arguments: Iterable[Any]) -> dict[str, GraphTensor]:
    return {
        one.name: GraphTensor(
            one.type,
            [size if isinstance(size, int) else -1 for size in one.shape],
            "batch" in str(one.shape[:1]).lower(),
        )
        for one in arguments
    }


def _may_batch(declared: list[dict[str, Any]], tensors: dict[str, GraphTensor]) -> bool:
    """Each begins with a free size, and none has been declared with that size among its dims."""
    ranks = {one["name"]: len(model_dims(one)) for one in declared}
    return all(one.shape[:1] == [-1] and len(one.shape) != ranks.get(name) for name, one in tensors.items())


def _declare(role: str, name: str, tensor: GraphTensor, *, has_rows: bool) -> dict[str, Any]:
    dims = tensor.shape[1:] if has_rows else tensor.shape
    entry = {"name": name, "data_type": tensor.data_type(f"the {role} '{name}'"), "dims": dims or [1]}
    return entry | ({"reshape": {"shape": []}} if has_rows and not dims else {})


def _check(role: str, name: str, declared: Declared, tensors: dict[str, GraphTensor], max_rows: int) -> None:
    subject, (data_type, shape) = f"the {role} '{name}'", declared
    if (tensor := tensors.get(name)) is None:
        raise HandrailError(f"{subject} is not in the model, whose {role}s are: {', '.join(tensors)}")
    if data_type != (own := tensor.data_type(subject)):
        raise HandrailError(f"{subject} has the wrong data_type; in the model it is {own}")
    if shape is None or not tensor.shape:
        return
    if max_rows and tensor.shape[0] not in (-1, 1 if max_rows == 1 else -1):
        raise HandrailError(
            f"{subject} has the shape {tensor.shape} in the model, whose first size cannot be a batch's; "
            "set max_batch_size to 0, or export the model with that size free"
        )
    pairs = list(zip(shape, tensor.shape, strict=False))[bool(max_rows) :]
    # A client must not be invited to send a size that the model refuses; an output's may be left open.
    fits = all(own in (size, -1) or (size == -1 and role == "output") for size, own in pairs)
    if not fits or len(shape) != len(tensor.shape):
        cause = ", with the batch's size first" if max_rows else ""
        raise HandrailError(
            f"{subject} has the shape {tensor.shape} in the model, but {shape} in the config{cause}"
        )
