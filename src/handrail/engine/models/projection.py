"""The linear layers that LoRA adapters can change, each for its own rows of a batch."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from handrail.engine.ops.interface import Linear, Role, RowUpdate, Updates


class Embeddings(Protocol):
    @property
    def token_count(self) -> int: ...

    def __call__(self, tokens: Tensor) -> Tensor:
        """[rows] -> [rows, width]"""


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    digest: bytes  # of what it computes, whatever it is called
    updates: dict["Projection", object]  # from `Linear.prepare_update`
    embeddings: Embeddings | None = None
    output: Linear | None = None  # an output layer of its own, which may have another number of tokens
    vectors: dict[str, Tensor] = field(default_factory=dict)  # by name, those that no projection reads

    @property
    def changes_vision(self) -> bool:
        return any(projection.role is Role.VISION for projection in self.updates)


@dataclass(frozen=True, slots=True)
class AdaptedRows:
    adapter: Adapter
    first: int = 0
    end: int | None = None  # None: the last


Adapted = Sequence[AdaptedRows]


def all_rows(adapter: Adapter | None) -> Adapted:
    return () if adapter is None else (AdaptedRows(adapter),)


def among_rows(adapted: Adapted, kept: Sequence[int]) -> Adapted:
    """For a batch of which only some rows, in ascending order, are kept."""
    moved = []
    for one in adapted:
        first, end = (
            bisect_left(kept, one.first),
            len(kept) if one.end is None else bisect_left(kept, one.end),
        )
        if first < end:
            moved.append(AdaptedRows(one.adapter, first, end))
    return moved


def gather_updates(adapted: Adapted, row_count: int) -> Updates:
    updates = defaultdict(list)
    for one in adapted:
        for projection, low_rank in one.adapter.updates.items():
            updates[projection.linear].append(RowUpdate(low_rank, one.first, one.end or row_count))
    return updates


@dataclass(frozen=True, slots=True, eq=False)
class Projection:
    """One or more of a checkpoint's linear layers over the same input, computed as one."""

    linear: Linear
    role: Role
    inputs: int
    outputs: dict[str, range]  # by the layer's name in the checkpoint

    def __call__(self, rows: Tensor, adapted: Adapted = ()) -> Tensor:
        updates = [
            RowUpdate(low_rank, one.first, one.end or rows.shape[0])
            for one in adapted
            if (low_rank := one.adapter.updates.get(self)) is not None
        ]
        return self.linear(rows, None, updates)
