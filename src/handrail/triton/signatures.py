"""Checks the tensors that a config declares, and turns them into a signature."""

import math
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.core.signature import ANY_SIZE, Signature, TensorSpec
from handrail.core.tensors import BYTES, ELEMENT_BYTES
from handrail.schemas.model_config import Config

_DATATYPES = {"TYPE_STRING": BYTES} | {f"TYPE_{name}": name for name in ELEMENT_BYTES}


def signature_of(config: Config) -> Signature:
    if config["max_batch_size"] < 0:
        raise HandrailError("max_batch_size must not be negative")
    return Signature(
        _specs(config, "input"), _specs(config, "output"), config["max_batch_size"], config["name"]
    )


def with_labels(signature: Signature, config: Config, folder: Path) -> Signature:
    """Reads each output's `label_filename` from the model's folder."""
    outputs = dict(signature.outputs)
    for entry in config["output"]:
        if file_name := entry["label_filename"]:
            outputs[entry["name"]] = replace(outputs[entry["name"]], labels=_read_labels(folder, file_name))
    return replace(signature, outputs=outputs)


def file_inside(folder: Path, field: str, name: str) -> Path:
    """A client may send the config, so a file that it names must lie in the model's folder."""
    if name.startswith("/") or ".." in Path(name).parts or "\0" in name:
        raise HandrailError(f"{field} must name a file inside the model's folder, unlike '{name}'")
    return folder / name


def _read_labels(folder: Path, file_name: str) -> tuple[str, ...]:
    try:
        lines = file_inside(folder, "label_filename", file_name).read_bytes().splitlines()
    except OSError as error:
        raise HandrailError(f"cannot read the label_filename '{file_name}': {error.strerror}") from error
    return tuple(line.decode("utf-8-sig", errors="replace") for line in lines)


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
