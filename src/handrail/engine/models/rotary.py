"""Rotary position embeddings, with the scalings that stretch them over a longer context."""

import numpy as np
import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from handrail.engine.models.checkpoint import Config, require, unsupported

_FIXED_SCALINGS = ("linear", "llama3", "yarn")  # the others change as a sequence grows


class Rotary:
    def __init__(self, config: Config, head_size: int) -> None:
        options = config["rope_parameters"]
        require(options, partial_rotary_factor=1.0)
        self.context_tokens: int = config["max_position_embeddings"]
        self.frequencies: Tensor  # radians a token
        if (kind := options["rope_type"]) == "default":
            self.frequencies = 1 / options["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size)
            self._gain = 1.0
        elif kind in _FIXED_SCALINGS:
            shape = LlamaConfig(
                rope_parameters=dict(options), head_dim=head_size, max_position_embeddings=self.context_tokens
            )
            self.frequencies, self._gain = ROPE_INIT_FUNCTIONS[kind](shape)
        else:
            raise unsupported("rope_type", kind)
        if kind == "yarn" and options["factor"]:
            stretched = int(options["original_max_position_embeddings"] * options["factor"])
            self.context_tokens = max(self.context_tokens, stretched)

    def __call__(self, positions: list[int]) -> Tensor:
        """[positions, head size]: cosines, then sines. In NumPy, whose calls cost less than torch's."""
        angles = np.array(positions, np.float32)[:, None] * self.frequencies.numpy()
        return torch.from_numpy(np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self._gain)
