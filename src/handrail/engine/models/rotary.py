"""Rotary position embeddings, with the scalings that stretch them over a longer context."""

import math

import numpy as np
import torch
from torch import Tensor

from handrail.engine.models.checkpoint import Config, require, unsupported


class Rotary:
    def __init__(self, config: Config, head_size: int) -> None:
        options = config["rope_parameters"]
        require(options, partial_rotary_factor=1.0)
        self.context_tokens: int = config["max_position_embeddings"]
        self._gain = 1.0
        plain = 1 / options["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size)  # radians a token
        match options["rope_type"]:
            case "default":
                self.frequencies: Tensor = plain
            case "linear":
                self.frequencies = plain / options["factor"]
            case "llama3":
                self.frequencies = _blend(plain, options["factor"], _llama3_slowing(options, plain))
            case "yarn":
                require(options, mscale=0, mscale_all_dim=0, truncate=True)
                trained = options["original_max_position_embeddings"]
                factor = options["factor"] or self.context_tokens / trained
                self.frequencies = _blend(plain, factor, _yarn_slowing(options, head_size))
                self._gain = options.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
                self.context_tokens = max(self.context_tokens, int(trained * factor))
            case other:
                raise unsupported("rope_type", other)

    def __call__(self, positions: list[int]) -> Tensor:
        """[positions, head size]: cosines, then sines. In NumPy, whose calls cost less than torch's."""
        angles = np.array(positions, np.float32)[:, None] * self.frequencies.numpy()
        return torch.from_numpy(np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self._gain)


def _blend(plain: Tensor, factor: float, slowing: Tensor) -> Tensor:
    """Fast pairs, which tell neighbours apart, are left alone; slow ones are slowed by the whole factor."""
    slowing = slowing.clamp(0, 1)
    return plain * (1 - slowing) + plain / factor * slowing


def _llama3_slowing(options: Config, plain: Tensor) -> Tensor:
    """Linear in the number of turns that a pair makes over the original context."""
    turns = options["original_max_position_embeddings"] * plain / math.tau
    many, few = options["high_freq_factor"], options["low_freq_factor"]
    slowing: Tensor = (many - turns) / (many - few)
    return slowing


def _yarn_slowing(options: Config, head_size: int) -> Tensor:
    """Linear in a pair's number, between the pairs that make many turns and few."""

    def pair_that_makes(turns: float) -> float:
        period = options["original_max_position_embeddings"] / turns
        return head_size / 2 * math.log(period / math.tau, options["rope_theta"])

    first = max(math.floor(pair_that_makes(options.get("beta_fast") or 32)), 0)
    last = min(math.ceil(pair_that_makes(options.get("beta_slow") or 1)), head_size - 1)
    return (torch.arange(head_size // 2) - first) / ((last - first) or 0.001)
