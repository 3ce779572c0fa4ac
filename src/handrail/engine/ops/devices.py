"""Which device a name stands for, what it can run, and how numbers get there."""

import re
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from handrail.core.errors import HandrailError


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise _missing(name, "torch finds no Apple GPU")
        return torch.device("mps")
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise HandrailError(f"There is no device called '{name}'; use auto, cpu, cuda, cuda:N or mps.")
    if not torch.cuda.is_available():
        built = torch.backends.cuda.is_built()
        raise _missing(name, "torch finds no CUDA GPU" if built else "this torch was built without CUDA")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise _missing(name, f"the last GPU is cuda:{count - 1}")
    return torch.device("cuda", index)


def half_type(gpu: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it: some models' activations overflow float16."""
    if gpu.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(gpu) >= (8, 0)
    else:
        has_bfloat16 = torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def size_steps(device: torch.device) -> tuple[int, int]:
    """The most tokens in a step, and the most sequences. A full step takes about as long on any card."""
    if device.type != "cuda":
        return 256, 64
    card = torch.cuda.get_device_properties(device)
    return 2 ** (card.multi_processor_count.bit_length() + 4), min(max(card.total_memory >> 30, 16), 64) * 4


@cache
def triton_problem(gpu: torch.device) -> str | None:
    """Why kernels in Triton's language cannot run there. Most often the machine has no C compiler."""
    try:
        from handrail.engine.ops.cuda.launch import try_kernel

        try_kernel(gpu)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
    return None


def is_broken(device: torch.device) -> bool:
    """Whether CUDA has failed for good. An error's type does not tell: cuBLAS and Triton raise their own."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            return True
    return False


def upload(values: Tensor | ArrayLike, device: torch.device) -> Tensor:
    """As `.to(device)`, which would first wait for all that a GPU has been given to do."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def take_rows(rows: Tensor, wanted: list[int]) -> Tensor:
    """`rows[wanted]`, for ascending rows."""
    if len(wanted) == len(rows):
        return rows
    return rows[upload(np.array(wanted, np.int64), rows.device)]


def _missing(name: str, reason: str) -> HandrailError:
    """Not UNSUPPORTED, which would hand the model to transformers on the same missing device."""
    return HandrailError(f"The device '{name}' is not available: {reason}. Use --device auto or cpu.")
