"""Checks the tensors that a config declares, and turns them into a signature."""

import math
from itertools import pairwise

from handrail.core.errors import HandrailError
from handrail.core.signature import ANY_SIZE, Signature, TensorSpec
from handrail.core.tensors import BYTES, ELEMENT_FORMATS
from handrail.hosting.triton.config import Config

_DATATYPES = {"TYPE_STRING": BYTES} | {f"TYPE_{name}": name for name in ELEMENT_FORMATS}


def signature_of(config: Config) -> Signature:
    if config["max_batch_size"] < 0:
        raise HandrailError("max_batch_size must not be negative")
    return Signature(_specs(config, "input"), _specs(config, "output"), config["max_batch_size"])


def _specs(config: Config, role: str) -> dict[str, TensorSpec]:
    batch = (ANY_SIZE,) if config["max_batch_size"] else ()
    specs = {}
    for entry in config[role]:
        name = entry["name"]
        if not name:
            raise HandrailError(f"an {role} has no name")
        if name in specs:
            raise HandrailError(f"the {role} '{name}' is declared twice")
        specs[name] = _spec(entry, f"the {role} '{name}'", batch)
    return specs


def _spec(entry: Config, subject: str, batch: tuple[int, ...]) -> TensorSpec:
    dims = entry["dims"]
    model_dims = entry["reshape"]["shape"] if "reshape" in entry else dims
    if entry["data_type"] not in _DATATYPES:
        raise HandrailError(f"{subject} needs a data_type, such as TYPE_FP32")
    if not dims:
        raise HandrailError(f"{subject} needs dims")
    if any(size < 1 and size != ANY_SIZE for size in dims + model_dims):
        raise HandrailError(f"each size of {subject} must be positive, or -1 for any")
    if _fixed_runs(dims) != _fixed_runs(model_dims):
        raise HandrailError(f"{subject} has dims {dims}, which cannot be reshaped to {model_dims}")
    datatype, optional = _DATATYPES[entry["data_type"]], entry.get("optional", False)
    return TensorSpec(entry["name"], datatype, (*batch, *dims), (*batch, *model_dims), optional)


def _fixed_runs(dims: list[int]) -> list[int]:
    """The elements between one free size and the next: [2, 3, -1, 4] gives [6, 4]."""
    cuts = [-1, *(index for index, size in enumerate(dims) if size == ANY_SIZE), len(dims)]
    return [math.prod(dims[before + 1 : after]) for before, after in pairwise(cuts)]
