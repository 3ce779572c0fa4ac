"""Writes the config.pbtxt that a model's code suggests, with a comment on everything that is a guess."""

from dataclasses import dataclass

from google.protobuf.text_encoding import CEscape

from handrail.core.signature import ANY_SIZE


@dataclass(frozen=True, slots=True)
class InferredTensor:
    name: str
    data_type: str = "TYPE_FP32"
    dims: tuple[int, ...] = (ANY_SIZE,)
    is_type_known: bool = False
    are_dims_known: bool = False
    is_optional: bool = False


@dataclass(frozen=True, slots=True)
class InferredConfig:
    inputs: tuple[InferredTensor, ...]
    outputs: tuple[InferredTensor, ...]
    is_decoupled: bool
    unnamed_roles: tuple[str, ...] = ()  # "input", "output": the code has some whose names it computes


def draft_config(inferred: InferredConfig) -> str:
    """It has no `name`, so that it fits whatever the folder is called."""
    lines = ['backend: "python"', "max_batch_size: 0  # so dims are whole shapes"]
    for role, tensors in (("input", inferred.inputs), ("output", inferred.outputs)):
        lines += [line for tensor in tensors for line in _declare(role, tensor)]
        if role in inferred.unnamed_roles:
            lines.append(f"# Add each {role} whose name the code works out as it runs.")
    if inferred.is_decoupled:
        lines.append("model_transaction_policy { decoupled: true }  # the code streams its responses")
    return "\n".join(lines) + "\n"


def _declare(role: str, tensor: InferredTensor) -> list[str]:
    fields = [
        f'name: "{CEscape(tensor.name.encode(errors="replace"), as_utf8=False)}"',
        f"data_type: {tensor.data_type}{'' if tensor.is_type_known else '  # a guess'}",
        f"dims: {list(tensor.dims)}{'' if tensor.are_dims_known else '  # a guess'}",
        *(["optional: true"] if tensor.is_optional else []),
    ]
    return [f"{role} {{", *(f"  {field}" for field in fields), "}"]
