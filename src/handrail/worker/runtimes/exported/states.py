"""Implicit state: outputs of one request of a sequence, kept to be inputs of its next."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from handrail.core.errors import HandrailError
from handrail.core.requests import TensorRequest
from handrail.core.signature import SEQUENCE_SLOT
from handrail.core.tensors import BYTES, zeros
from handrail.worker.runtimes.exported.arrays import Array, Arrays, datatype_of, to_array


class SequenceStates:
    """Held by slot and not by id, so a sequence that idles out or is cancelled leaves nothing to pile up."""

    def __init__(self, config: dict[str, Any], model_folder: Path) -> None:
        states = config.get("sequence_batching", {}).get("state", ())
        row = (1,) if config["max_batch_size"] else ()
        self.outputs = {state["input_name"]: state["output_name"] for state in states}
        self._initial = {state["input_name"]: _initial(state, row, model_folder) for state in states}
        self._by_slot: dict[object, Arrays] = {}

    def read(self, request: TensorRequest) -> Arrays:
        slot = request.parameters.get(SEQUENCE_SLOT)
        if request.parameters.get("sequence_start"):  # even if it then fails, the last sequence's must go
            self._by_slot.pop(slot, None)
        return self._by_slot.get(slot, self._initial)

    def write(self, request: TensorRequest, outputs: Arrays) -> None:
        """A warm-up, or what fills an empty slot, has none to write."""
        if (slot := request.parameters.get(SEQUENCE_SLOT)) is not None:
            self._by_slot[slot] = {name: outputs[output].copy() for name, output in self.outputs.items()}


def _initial(state: dict[str, Any], row: tuple[int, ...], model_folder: Path) -> Array:
    given = next(iter(state["initial_state"]), state)
    tensor = zeros(state["input_name"], datatype_of(state), (*row, *map(abs, given["dims"])))  # -1 is 1
    if "data_file" not in given:
        return to_array(tensor)
    name = f"initial_state/{given['data_file']}"
    try:
        data = (model_folder / name).read_bytes()
    except OSError as error:
        raise HandrailError(f"Cannot read {name}: {error.strerror}.") from error
    if tensor.datatype == BYTES:
        return to_array(replace(tensor, data=data))
    if len(data) < len(tensor.data):
        raise HandrailError(f"{name} is too short for {math.prod(tensor.shape)} {tensor.datatype} elements.")
    return to_array(replace(tensor, data=data[: len(tensor.data)]))
