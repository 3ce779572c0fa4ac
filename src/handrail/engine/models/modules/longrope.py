"""LongRoPE rotates all of a sequence by other angles once it is longer than the model's original context.

transformers chooses by the largest position in a step. Here each sequence's own length decides.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from handrail.engine.models.checkpoint import unsupported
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
            vars(module)["forward"] = partial(_rotate, module, limit)
    return min(limits, default=None)


def _rotate(module: Any, limit: int, x: Tensor, position_ids: Tensor) -> list[Tensor]:
    """Cosines and sines, each [1, rows, size]."""
    batch, rotate = step_of(module).batch, partial(type(module).forward, module, x)
    are_long = [length > limit for length in batch.lengths or (span.end for span in batch.spans)]
    short, long = [], []
    if not all(are_long):
        short = list(rotate(position_ids.clamp(max=limit - 1)))
    if any(are_long):  # one more position, which is past the limit
        long = [one[..., :-1, :] for one in rotate(functional.pad(position_ids, (0, 1), value=limit))]
    if not (short and long):
        return short or long
    rows = [is_long for is_long, span in zip(are_long, batch.spans, strict=True) for _ in range(span.length)]
    chosen = upload(torch.tensor(rows)[:, None], x.device)
    return [torch.where(chosen, *pair) for pair in zip(long, short, strict=True)]
