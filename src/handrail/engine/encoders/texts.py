"""Hands texts to a model end to end, so that its embeddings meet no padding either."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handrail.engine.encoders.layout import BatchLayout, laid_out

# Takes the base model, its arguments for each token, each [rows], and the lengths. Gives [rows, width].
TextCall = Callable[[Any, dict[str, Tensor], Sequence[int]], Tensor]


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def choose_packed_call(base: Any) -> TextCall:
    """Only a proof can tell whether the model agrees with it."""
    return partial(_call_packed, getattr(getattr(base, "embeddings", None), "padding_idx", None))


def call_padded(base: Any, arguments: dict[str, Tensor], lengths: Sequence[int]) -> Tensor:
    is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    padded = {
        name: one.new_zeros(is_real.shape).masked_scatter_(is_real, one) for name, one in arguments.items()
    }
    hidden: Tensor = base(**padded, attention_mask=is_real.long())[0]
    return hidden[is_real]


def _call_packed(
    padding: int | None, base: Any, arguments: dict[str, Tensor], lengths: Sequence[int]
) -> Tensor:
    """padding: RoBERTa and its relatives count positions from this token's number on, and skip that token."""
    tokens = arguments["input_ids"].numpy()
    is_counted = np.ones(len(tokens), bool) if padding is None else tokens != padding
    counts = np.append(0, is_counted.cumsum())
    places = counts[1:] - counts[np.cumsum([0, *lengths[:-1]])].repeat(lengths)
    positions = places - 1 if padding is None else places * is_counted + padding
    given = {
        **arguments,
        "position_ids": torch.from_numpy(positions),
        "attention_mask": torch.ones(len(tokens)),
    }
    with laid_out(BatchLayout(lengths)):
        hidden: Tensor = base(**{name: one[None] for name, one in given.items()})[0]
    return hidden[0]
