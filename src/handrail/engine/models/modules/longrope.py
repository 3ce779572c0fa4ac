"""LongRoPE rotates all of a sequence by other angles once it is longer than the model's original context.

transformers chooses by the largest position in a step. Here each sequence's own length decides.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from handrail.engine.models.checkpoint import unsupported
from handrail.engine.models.decoder import PackedBatch
from handrail.engine.models.modules.step import step_of
from handrail.engine.ops.devices import upload


def exchange_longrope(model: Any) -> int | None:
    """Returns the most tokens that a short sequence has, if the model tells short from long."""
    limits = set()
    for module in model.modules():
        if "longrope" in str(kind := getattr(module, "rope_type", "")):
            limits.add(limit := module.config.rope_parameters.get("original_max_position_embeddings"))
            if limit is None or len(limits) > 1:
                raise unsupported("rope_type", kind)
            vars(module)["forward"] = partial(_forward, module, limit)
    return min(limits, default=None)


@dataclass(frozen=True, slots=True)
class LongRope:
    module: Any
    limit: int
    like: Tensor = field(compare=False)  # of the activations' type, and on their device

    def __call__(self, batch: PackedBatch, positions: Tensor) -> Tensor:
        """[rows, 1] -> [1, rows, cosines and then sines]"""
        are_long = [length > self.limit for length in batch.lengths or (span.end for span in batch.spans)]
        if not any(are_long):
            return self._short(positions.T)
        # One more position, which is past the limit.
        long = self._rotate(functional.pad(positions.T, (0, 1), value=self.limit))[:, :-1]
        if all(are_long):
            return long
        rows = [
            is_long for is_long, span in zip(are_long, batch.spans, strict=True) for _ in range(span.length)
        ]
        return torch.where(upload(torch.tensor(rows)[:, None], long.device), long, self._short(positions.T))

    def _short(self, position_ids: Tensor) -> Tensor:
        return self._rotate(position_ids.clamp(max=self.limit - 1))

    def _rotate(self, position_ids: Tensor) -> Tensor:
        return torch.cat(type(self.module).forward(self.module, self.like, position_ids), dim=-1)


def _forward(module: Any, limit: int, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    step, rope = step_of(module), LongRope(module, limit, x.new_empty(0))
    return step.call(rope, step.batch, position_ids.T).chunk(2, dim=-1)
