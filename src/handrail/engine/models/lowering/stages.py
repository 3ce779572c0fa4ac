"""The parts of a lowered step. Most only add a task to a list, which the kernels then run in one call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from handrail.engine.models.decoder import PackedBatch
from handrail.engine.ops.interface import Updates
from handrail.engine.ops.native_experts import FusedExperts
from handrail.engine.ops.native_linear import NativeLinear
from handrail.engine.ops.native_tasks import ROW_TASK, Arguments, RunTasks, Task

Rows = Any  # a memoryview of float32 [rows, width]


class StepArguments(NamedTuple):
    """All that differs from one step to the next."""

    batch: Any  # a decoder's PackedBatch
    inputs: Sequence[Tensor]  # each [rows, width]
    attentions: Sequence[Any]  # NativeAttention
    recurrence: Any  # NativeRecurrence, if there are states
    states: Sequence[Tensor]
    updates: Updates
    memory: Rows = None  # for all the program's rows, in place of new memory


class TaskQueue:
    def __init__(self, run: RunTasks, arguments: StepArguments, row_floats: int) -> None:
        self._run, self.arguments, self.row_count = run, arguments, len(arguments.inputs[0])
        size = self.row_count * row_floats
        self.memory = arguments.memory or torch.empty(size, dtype=torch.float32).numpy().data
        self.tasks: list[Task] = []

    def finish(self) -> None:
        if self.tasks:
            self._run(tuple(self.tasks))
            self.tasks.clear()


Stage = Callable[..., None]  # takes the queue, its result and its sources


@dataclass(frozen=True, slots=True)
class RowStage:
    instructions: memoryview
    constants: memoryview
    local_count: int

    def __call__(self, queue: TaskQueue) -> None:
        queue.tasks.append(self.describe(queue.row_count, queue.memory))

    def describe(self, row_count: int, memory: Rows) -> Task:
        return ROW_TASK, (self.instructions, self.constants, self.local_count, row_count, memory)


@dataclass(frozen=True, slots=True)
class InputStage:
    number: int

    def __call__(self, queue: TaskQueue, result: Rows) -> None:
        queue.finish()
        np.asarray(result)[:] = queue.arguments.inputs[self.number].numpy()


@dataclass(frozen=True, slots=True)
class LinearStage:
    linear: NativeLinear

    def __call__(self, queue: TaskQueue, result: Rows, rows: Rows, residual: Rows = None) -> None:
        updates = queue.arguments.updates.get(self.linear, ())
        queue.tasks.append(self.linear.describe(rows, residual, result, updates))


@dataclass(frozen=True, slots=True)
class AttentionStage:
    cache: int
    layer: int

    def __call__(self, queue: TaskQueue, result: Rows, qkv: Rows) -> None:
        queue.tasks.append(queue.arguments.attentions[self.cache].describe(self.layer, qkv, result))


@dataclass(frozen=True, slots=True)
class RecurrentStage:
    layer: int
    kind: int
    fixed: Arguments = field(compare=False)

    def __call__(self, queue: TaskQueue, result: Rows, *sources: Rows) -> None:
        recurrence, states = queue.arguments.recurrence, queue.arguments.states[self.layer]
        queue.tasks.append(recurrence.describe(self.kind, self.fixed, states, sources, result))


@dataclass(frozen=True, slots=True)
class ExpertStage:
    experts: Any

    def __call__(self, queue: TaskQueue, result: Rows, rows: Rows, chosen: Rows, shares: Rows) -> None:
        queue.finish()  # the kernels sort the rows by expert before they start on a list
        numbers = np.array(chosen, np.int64)
        if isinstance(self.experts, FusedExperts):
            queue.tasks += self.experts.describe(rows, numbers, shares, result)
        else:
            given = as_tensor(rows), torch.from_numpy(numbers), as_tensor(shares)
            as_tensor(result).copy_(self.experts(*given))


@dataclass(frozen=True, slots=True)
class LookUpStage:
    """What the model finds for a token or a position, in torch."""

    look_up: Callable[[PackedBatch, Tensor], Tensor]  # from int64 [rows, width]

    def __call__(self, queue: TaskQueue, result: Rows, indices: Rows) -> None:
        queue.finish()
        found = self.look_up(queue.arguments.batch, as_tensor(indices).long())
        as_tensor(result).copy_(found.reshape(result.shape))


def as_tensor(rows: Rows) -> Tensor:
    return torch.from_numpy(np.asarray(rows))
