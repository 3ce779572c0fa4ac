"""Hands texts to a model end to end, so that its embeddings meet no padding either."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handrail.engine.encoders.layout import BatchLayout, laid_out
from handrail.engine.encoders.stack import LayerStack

# Takes the base model, its arguments for each token, each [rows], and the lengths. Gives [rows, width].
TextCall = Callable[[Any, dict[str, Tensor], Sequence[int]], Tensor]


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def list_packed_calls(stack: LayerStack) -> list[TextCall]:
    """The quickest first. Only a proof can tell whether a model agrees with one."""
    return [partial(_call_layers, stack), _call_packed]


def call_padded(base: Any, arguments: dict[str, Tensor], lengths: Sequence[int]) -> Tensor:
    is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    padded = {
        name: one.new_zeros(is_real.shape).masked_scatter_(is_real, one) for name, one in arguments.items()
    }
    hidden: Tensor = base(**padded, attention_mask=is_real.long())[0]
    return hidden[is_real]


def _call_packed(base: Any, arguments: dict[str, Tensor], lengths: Sequence[int]) -> Tensor:
    given = _add_positions(base, arguments, lengths)
    with laid_out(BatchLayout(lengths)):
        hidden: Tensor = base(**given, attention_mask=torch.ones_like(given["input_ids"]))[0]
    return hidden[0]


def _call_layers(
    stack: LayerStack, base: Any, arguments: dict[str, Tensor], lengths: Sequence[int]
) -> Tensor:
    """For a model that is only its embeddings and its layers, as BERT. That saves half of a step's Python."""
    return stack.run_rows([base.embeddings(**_add_positions(base, arguments, lengths))[0]], lengths, lengths)


def _add_positions(base: Any, arguments: dict[str, Tensor], lengths: Sequence[int]) -> dict[str, Tensor]:
    """As a batch of one. RoBERTa and its relatives count on from the padding token's number, and skip it."""
    tokens = arguments["input_ids"].numpy()
    padding = getattr(getattr(base, "embeddings", None), "padding_idx", None)
    is_counted = np.ones(len(tokens), bool) if padding is None else tokens != padding
    counts = np.append(0, is_counted.cumsum())
    places = counts[1:] - counts[np.cumsum([0, *lengths[:-1]])].repeat(lengths)
    positions = places - 1 if padding is None else places * is_counted + padding
    given = {**arguments, "position_ids": torch.from_numpy(positions)}
    return {name: one[None] for name, one in given.items()}
