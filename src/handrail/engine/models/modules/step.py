"""How the exchanged parts learn of the step. transformers hands its own arguments on only in some models."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Size, Tensor, nn

from handrail.engine.models.decoder import PackedBatch
from handrail.engine.ops.interface import Updates
from handrail.engine.ops.recurrence import Recurrence

# Takes the queries, keys and values, each [1, heads, rows, size], the mask and transformers' options.
Attend = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]


class StateStep(NamedTuple):
    recurrence: Recurrence
    take: Callable[[tuple[int, ...]], Tensor]  # the next call's states, given the shape of one


@dataclass(frozen=True, slots=True)
class ModuleStep:
    batch: PackedBatch
    updates: Updates
    attend: Attend | None  # None where transformers' own attention runs
    states: StateStep | None = None  # likewise for its recurrent layers
    call: Callable[..., Tensor] = operator.call  # for linear layers and experts, so that a trace sees them


class StepSlot:
    """One for a tree of modules, each of which has it as an attribute. It is filled during a step."""

    step: ModuleStep

    def attach(self, model: nn.Module) -> None:
        for module in model.modules():
            vars(module)["handrail_slot"] = self

    @contextmanager
    def holding(self, step: ModuleStep) -> Iterator[None]:
        self.step = step
        try:
            yield
        finally:
            del self.step


def step_of(module: nn.Module) -> ModuleStep:
    slot: StepSlot = vars(module)["handrail_slot"]
    return slot.step


def by_row(argument: Tensor) -> Tensor:
    """One of the model's, whose last axis is that of the rows, as [rows, all else]."""
    return argument.view(-1, argument.shape[-1]).T


def forms_of(inputs: Mapping[str, Tensor]) -> dict[str, Size]:
    """The shapes of the model's arguments, less the axis of the rows."""
    return {name: one.shape[:-1] for name, one in inputs.items()}
