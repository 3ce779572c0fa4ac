"""Orders a `RowGraph` into stages, and gives each value a place in memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from handrail.engine.models.lowering.graph import GraphNode, Instructions, Operation, RowGraph
from handrail.engine.models.lowering.stages import RowStage, Stage, StepArguments, TaskQueue, as_tensor
from handrail.engine.ops.interface import LayerNorm
from handrail.engine.ops.native_tasks import RunTasks

_LINE_FLOATS = 16
_LOCALS, _CONSTANTS = 0, 1  # as in kernels/kernels.h


class PlacedStage(NamedTuple):
    stage: Stage
    slots: Sequence[int]  # of its result, and then of its sources
    is_pure: bool


@dataclass(frozen=True, slots=True)
class StepProgram:
    stages: Sequence[PlacedStage]
    slots: Sequence[tuple[int, int]]  # the start and width of each, as in the kernels' `Operand`
    row_floats: int
    result_slot: int

    def __call__(self, run: RunTasks, arguments: StepArguments) -> Tensor:
        queue = TaskQueue(run, arguments, self.row_floats)
        count, memory = queue.row_count, np.asarray(queue.memory)
        views = [
            memory[at * count : (at + width) * count].reshape(-1, width).data for at, width in self.slots
        ]
        for stage, slots, _ in self.stages:
            stage(queue, *[views[slot] for slot in slots])
        queue.finish()
        return as_tensor(views[self.result_slot])


class _SlotPool:
    """A slot is reused at the same width only, so no row ever lies where another's did."""

    def __init__(self) -> None:
        self.slots: list[tuple[int, int]] = []
        self.size = 0
        self.taken: dict[int, int] = {}  # by value
        self._free: dict[int, list[int]] = defaultdict(list)

    def take(self, value: int, width: int) -> None:
        if not self._free[width]:
            self._free[width].append(len(self.slots))
            self.slots.append((self.size, width))
            self.size += width + -width % _LINE_FLOATS
        self.taken[value] = self._free[width].pop()

    def release(self, value: int) -> None:
        if (slot := self.taken.get(value)) is not None:
            self._free[self.slots[slot][1]].append(slot)


def build_program(graph: RowGraph, result: int) -> StepProgram:
    groups = list(_group(find_needed(graph.nodes, result)))
    readers = {value: node for group in groups for node in group for value in (node.result, *node.sources)}
    del readers[result]  # which leaves the last reader of each value that may be overwritten
    kept, stages = _SlotPool(), []
    for group in groups:
        local, members = _SlotPool(), set(group)
        for node in group:
            stays = isinstance(node.work, Instructions) and readers.get(node.result) in members
            (local if stays else kept).take(node.result, graph.widths[node.result])
            for value in {node.result, *node.sources}:
                if readers.get(value) is node:
                    (local if value in local.taken else kept).release(value)
        if isinstance(node.work, Instructions):
            stages.append(PlacedStage(_encode(graph, group, kept, local), (), is_pure=True))
        else:
            slots = [kept.taken[value] for value in (node.result, *node.sources)]
            stages.append(PlacedStage(node.work, slots, node.is_pure))
    return StepProgram(stages, kept.slots, kept.size, kept.taken[result])


def encode_norm(norm: LayerNorm) -> RowStage:
    """It changes rows in place, in a memory that holds nothing else."""
    constants = np.concatenate([norm.weight.numpy(), norm.bias.numpy(), [norm.epsilon]], dtype=np.float32)
    row = (0, len(norm.weight), 0, len(norm.weight))
    instruction = np.array([Operation.NORMALISE, *row, *row, _CONSTANTS, 0, 0, len(constants)], np.int32)
    return RowStage(instruction.data, constants.data, 0)


def find_needed(nodes: Sequence[GraphNode], result: int) -> list[GraphNode]:
    values, needed = {result}, []
    for node in reversed(nodes):
        if node.result in values or not node.is_pure:
            values.update(node.sources)
            needed.append(node)
    return needed[::-1]


def _group(nodes: Sequence[GraphNode]) -> Iterator[list[GraphNode]]:
    """Instructions wait until a kernel needs one of them, as threads meet after every stage."""
    waiting: dict[int, GraphNode] = {}
    for node in nodes:
        if isinstance(node.work, Instructions):
            waiting[node.result] = node
            continue
        if not waiting.keys().isdisjoint(node.sources):
            yield list(waiting.values())
            waiting = {}
        yield [node]
    if waiting:
        yield list(waiting.values())


def _encode(graph: RowGraph, group: Sequence[GraphNode], kept: _SlotPool, local: _SlotPool) -> RowStage:
    """As an array of the kernels' `Instruction`."""
    parts = [node.work for node in group if isinstance(node.work, Instructions)]
    columns, counts = np.concatenate([one.operands for one in parts]).reshape(-1, 2).T
    values, which = np.unique(columns >> 32, return_inverse=True)
    places, constants = [], bytearray()
    for value in values.tolist():
        if value in graph.constants:
            places.append((_CONSTANTS, 0, len(constants) // 4))
            constants += graph.constants[value].tobytes()
        elif value in local.taken:
            places.append((_LOCALS, 0, local.slots[local.taken[value]][0]))
        else:
            places.append((*kept.slots[kept.taken[value]], 0))
    operands = np.column_stack([np.array(places)[which], counts])
    operands[:, 2] += columns & 0xFFFFFFFF
    operations = np.repeat([one.operation for one in parts], [len(one.operands) for one in parts])
    table = np.column_stack([operations, operands.reshape(len(operations), -1)])
    return RowStage(table.astype(np.int32, order="C").data, memoryview(constants), local.size)
