"""Finds the smallest call that an encoder answers sooner on the engine, with the look at the live model.

That look reads every weight, which for a few tokens takes about as long as transformers' whole call.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from handrail.patches.accelerate.fallback import FallbackError

Run = Callable[[dict[str, Tensor]], object]

_TEXTS = ((1, 8), (1, 16), (1, 32), (2, 32), (4, 32), (8, 32), (16, 32))  # rows and tokens
_TRIES = 3
_ENOUGH_S = 0.5
_MARGIN = 0.95


def sample_inputs(model: Any) -> Iterator[dict[str, Tensor]]:
    """From small to large. Time does not depend on their values."""
    config = model.config
    if model.main_input_name == "input_ids":
        for rows, tokens in _TEXTS:
            ids = torch.arange(min(tokens, getattr(config, "max_position_embeddings", tokens) // 2))
            yield {"input_ids": (ids % config.vocab_size).repeat(rows, 1)}
    elif model.main_input_name == "pixel_values" and isinstance(
        side := getattr(config, "image_size", None), int
    ):
        yield {"pixel_values": torch.ones(1, getattr(config, "num_channels", 3), side, side)}
    else:
        raise FallbackError("the engine takes only encoders of tokens, or of pictures with a usual size")


def find_break_even(samples: list[dict[str, Tensor]], theirs: Run, ours: Run) -> int:
    """In values of the main input."""
    for sample in samples:
        their_times: list[float] = []
        our_times: list[float] = []
        while len(our_times) < _TRIES and (len(our_times) < 2 or sum(their_times) < _ENOUGH_S):
            their_times.append(_time(theirs, sample))
            our_times.append(_time(ours, sample))
        if min(our_times) < _MARGIN * min(their_times):
            return sum(one.numel() for one in sample.values())
    raise FallbackError("the engine was measured to be no faster for it on this machine")


def _time(run: Run, sample: dict[str, Tensor]) -> float:
    started = time.perf_counter()
    run(sample)
    return time.perf_counter() - started
