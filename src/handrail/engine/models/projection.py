"""The layers that LoRA adapters can change, each for its own rows of a batch."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from handrail.engine.ops.devices import upload
from handrail.engine.ops.interface import Linear, Norm, Role, RowUpdate, Updates


class TokenEmbeddings(Protocol):
    @property
    def token_count(self) -> int: ...

    def __call__(self, tokens: Tensor) -> Tensor:
        """[rows] -> [rows, width]"""


@dataclass(frozen=True, slots=True)
class OwnOutput:
    """The size of an adapter's vocabulary, and the logits in it that the base's output layer cannot give."""

    token_count: int
    tokens: Tensor  # int64, ascending
    linear: Linear | None  # whose outputs are their logits; None if there are none
    update: object  # from its `prepare_update`

    @property
    def is_whole(self) -> bool:
        return len(self.tokens) == self.token_count

    def __call__(self, hidden: Tensor, shared: Sequence[Tensor]) -> Tensor:
        """shared: for each row, the logits from the base's layer; none if this one `is_whole`."""
        if self.linear is None:
            return torch.stack([row[: self.token_count] for row in shared])
        own = self.linear(hidden, None, [RowUpdate(self.update, 0, len(hidden))]).float()
        if self.is_whole:
            return own
        logits = functional.pad(torch.stack(list(shared)), (0, self.token_count - len(shared[0])))
        logits[:, upload(self.tokens, own.device)] = own
        return logits


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    digest: bytes  # of what it computes, whatever it is called
    updates: dict["Projection", object]  # from `Linear.prepare_update`
    embeddings: TokenEmbeddings | None
    output: OwnOutput | None
    plain: dict[str, Tensor]  # float32, by name: its own of the weights that no projection reads
    changes_vision: bool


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


@dataclass(frozen=True, slots=True)
class PlainWeight:
    """One of the vision tower's that no projection reads."""

    name: str
    base: Tensor

    def __call__(self, adapted: Adapted) -> Tensor:
        """All the tiles of a batch have one adapter."""
        own = adapted[0].adapter.plain.get(self.name) if adapted else None
        return self.base if own is None else upload(own, self.base.device).to(self.base.dtype)


class NamedNorm(NamedTuple):
    layer: str
    norm: Norm


@dataclass(frozen=True, slots=True, eq=False)
class Projection:
    """One or more of a checkpoint's linear layers over the same input, computed as one."""

    linear: Linear
    role: Role
    inputs: int
    outputs: dict[str, range]  # by the layer's name in the checkpoint
    norm: NamedNorm | None  # its prologue, if that is one

    def __call__(self, rows: Tensor, adapted: Adapted = (), residual: Tensor | None = None) -> Tensor:
        updates = [
            RowUpdate(low_rank, one.first, one.end or rows.shape[0])
            for one in adapted
            if (low_rank := one.adapter.updates.get(self)) is not None
        ]
        return self.linear(rows, residual, updates)
