"""Turns a config's `model_warmup` into the batches that each instance runs before it is ready."""

import math
import random
from dataclasses import replace
from pathlib import Path, PurePath

from handrail.core.errors import HandrailError
from handrail.core.requests import TensorRequest
from handrail.core.signature import Signature
from handrail.core.tensors import BYTES, ELEMENT_BYTES, Tensor, zeros
from handrail.schemas.model_config import Config
from handrail.supervisor.worker_client import WarmUp

_MAX_INPUT_BYTES = 2**30  # of one input, over a whole batch


def read_warm_ups(config: Config, signature: Signature, model_folder: Path) -> list[WarmUp]:
    sequences = config.get("sequence_batching", {})
    controls = {entry["name"] for entry in sequences.get("control_input", ())}
    controls |= {state["input_name"] for state in sequences.get("state", ())}  # not a client's to send either
    warm_ups = []
    for sample in config["model_warmup"]:
        if sample["batch_size"]:
            try:
                requests = _requests(sample, signature, controls, model_folder / "warmup")
            except HandrailError as error:
                raise HandrailError(
                    f"its warm-up '{sample['name']}' is wrong. {error.message.rstrip('.')}"
                ) from error
            warm_ups.append(WarmUp(sample["name"], requests, max(sample["count"], 1)))
    return warm_ups


def _requests(
    sample: Config, signature: Signature, controls: set[str], folder: Path
) -> tuple[TensorRequest, ...]:
    """As on Triton, a batch of N is N requests of one row."""
    size: int = sample["batch_size"]
    if size > (max_size := max(signature.max_batch_size, 1)):
        raise HandrailError(f"The batch size is {size}; the model takes at most {max_size}.")
    row = (1,) if signature.max_batch_size else ()
    tensors = [
        _tensor(name, entry, (*row, *entry["dims"]), size, folder) for name, entry in sample["inputs"].items()
    ]
    request = signature.admit(TensorRequest(tuple(each for each in tensors if each.name not in controls)))
    inputs = (*(each for each in tensors if each.name in controls), *request.inputs)
    return (replace(request, inputs=inputs, takes_stream=True),) * size


def _tensor(name: str, entry: Config, shape: tuple[int, ...], batch_size: int, folder: Path) -> Tensor:
    datatype = BYTES if entry["data_type"] == "TYPE_STRING" else entry["data_type"].removeprefix("TYPE_")
    if datatype != BYTES and datatype not in ELEMENT_BYTES:
        raise HandrailError(f"The input '{name}' needs a data_type.")
    if any(size < 0 for size in shape):
        raise HandrailError(f"The input '{name}' needs fixed dims, not {entry['dims']}.")
    if batch_size * math.prod(shape) * ELEMENT_BYTES.get(datatype, 4) > _MAX_INPUT_BYTES:
        raise HandrailError(f"The input '{name}' is over {_MAX_INPUT_BYTES >> 30} GiB.")
    tensor = zeros(name, datatype, shape)
    if "input_data_file" in entry:
        data = _read(folder, entry["input_data_file"])
        return replace(tensor, data=data if datatype == BYTES else data[: len(tensor.data)])
    if "random_data" in entry and datatype != BYTES:  # random lengths would make no strings at all
        data = random.randbytes(len(tensor.data))
        return replace(tensor, data=data.translate(b"\0\1" * 128) if datatype == "BOOL" else data)
    if "zero_data" in entry or "random_data" in entry:
        return tensor
    raise HandrailError(f"The input '{name}' needs zero_data, random_data or input_data_file.")


def _read(folder: Path, name: str) -> bytes:
    # A config can come from a client, which must not get to name any file of the server's.
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts or "\0" in name:
        raise HandrailError(f"The input_data_file {name!r} is not inside {folder.name}/.")
    try:
        return (folder / name).read_bytes()
    except OSError as error:
        raise HandrailError(f"Cannot read {folder.name}/{name}: {error.strerror}.") from error
