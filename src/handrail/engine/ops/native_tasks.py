"""How work is handed to the CPU kernels: as tuples of numbers and buffers, many in one call."""

from collections.abc import Callable

import torch
from torch import Tensor

Arguments = tuple[object, ...]
Task = tuple[int | Arguments, ...]  # `read_task` in kernels/module.c reads it
RunTasks = Callable[[tuple[Task, ...]], None]

CONVOLUTION_TASK, SCAN_TASK, ROW_TASK = 2, 3, 4  # `TaskKind` in kernels/kernels.h


def empty_floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def view(tensor: Tensor) -> memoryview:
    """It hands out its buffer much sooner than an array does."""
    return tensor.numpy().data


def float_view(vector: Tensor | None) -> memoryview | None:
    return None if vector is None else view(vector.detach().to("cpu", torch.float32).contiguous())
