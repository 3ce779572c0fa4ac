"""What both backends read from a config. The front has checked the values."""

import logging
from typing import Any

from handrail.core.specs import TritonSpec

Declared = tuple[str, list[int] | None]  # a data_type, and the shape if that is known; -1 is any size


def switch(config: dict[str, Any], name: str, default: bool = False) -> bool:
    return default if (text := parameters(config).get(name)) is None else text.lower() in ("true", "on", "1")


def count(config: dict[str, Any], name: str) -> int:
    """0 leaves the choice to the server."""
    return max(int(parameters(config).get(name, 0)), 0)


def parameters(config: dict[str, Any]) -> dict[str, str]:
    return {name: value["string_value"] for name, value in config["parameters"].items()}


def choose_device(spec: TritonSpec, has_cuda: bool, remedy: str) -> str:
    """A group with no kind is placed on any visible GPU, whatever the installed package can do."""
    if spec.instance_kind != "GPU" or has_cuda:
        return spec.instance_kind
    logging.getLogger("handrail").warning("'%s' runs on the CPU; for the GPU, %s.", spec.name, remedy)
    return "CPU"


def fed_inputs(config: dict[str, Any]) -> dict[str, Declared]:
    """All that a run is given."""
    row = [-1] if config["max_batch_size"] else []
    fed: dict[str, Declared] = {
        entry["name"]: (entry["data_type"], [-1] if entry["allow_ragged_batch"] else row + model_dims(entry))
        for entry in config["input"]
    }
    fed |= {name: (one["data_type"], None) for one in config["batch_input"] for name in one["target_name"]}
    sequences = config.get("sequence_batching", {})
    for entry in sequences.get("control_input", ()):
        control = entry["control"][0]
        pairs = (
            f"TYPE_{name.upper()}" for name in ("int32", "fp32", "bool") if control[f"{name}_false_true"]
        )
        fed[entry["name"]] = next(pairs, control["data_type"]), [*row, 1]
    return fed | {
        one["input_name"]: (one["data_type"], row + one["dims"]) for one in sequences.get("state", ())
    }


def read_outputs(config: dict[str, Any]) -> dict[str, Declared]:
    """All that is taken from a run."""
    row = [-1] if config["max_batch_size"] else []
    scattered = {name for entry in config["batch_output"] for name in entry["target_name"]}
    read: dict[str, Declared] = {
        entry["name"]: (entry["data_type"], None if entry["name"] in scattered else row + model_dims(entry))
        for entry in config["output"]
    }
    for state in config.get("sequence_batching", {}).get("state", ()):
        read.setdefault(state["output_name"], (state["data_type"], row + state["dims"]))
    return read


def model_dims(entry: dict[str, Any]) -> list[int]:
    return list(entry["reshape"]["shape"] if "reshape" in entry else entry["dims"])
