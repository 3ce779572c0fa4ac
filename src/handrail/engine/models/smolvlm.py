"""The connector of SmolVLM and Idefics3: each square of neighbouring patches becomes one token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from handrail.engine.models.checkpoint import Config, WeightScope, unsupported
from handrail.engine.models.projection import Adapted
from handrail.engine.models.vision import PlainNorm, VisionTransformer


class SmolVlmEncoder:
    separator: Tensor | None = None

    def __init__(self, config: Config, own: WeightScope) -> None:
        vision = config["vision_config"]
        self._tower = VisionTransformer(vision, own / "vision_model", vision["num_hidden_layers"])
        if not _has_ordered_positions(self._tower.side):
            raise unsupported("number of patches across a tile", self._tower.side)
        self._norm = PlainNorm(vision, own / "vision_model.post_layernorm")
        self._square: int = config["scale_factor"]
        self._side = self._tower.side // self._square
        self.placeholder: int = config["image_token_id"]
        self.tile_pixels = self._tower.tile_pixels
        self.tile_patches = self._tower.row_count
        self.tile_tokens = self._side**2
        inputs, width = vision["hidden_size"] * self._square**2, config["text_config"]["hidden_size"]
        self._project = (own / "connector.modality_projection").project(inputs, bias=False, proj=width)

    def __call__(self, tiles: Sequence[Tensor], adapted: Adapted = ()) -> Tensor:
        patches = self._norm(self._tower(tiles, adapted), adapted)
        grid = patches.reshape(len(tiles) * self._side, self._square, self._side, self._square, -1)
        return self._project(grid.transpose(1, 2).reshape(len(tiles) * self.tile_tokens, -1), adapted)

    def layout(self, tile_count: int, height: int, width: int) -> Tensor:
        return torch.arange(tile_count * self.tile_tokens)


def _has_ordered_positions(side: int) -> bool:
    """transformers finds a patch's position by fractions, and for a few sizes their rounding repeats some."""
    fractions, bounds = torch.arange(side) * (1 / torch.tensor(side)), torch.arange(1 / side, 1, 1 / side)
    return torch.equal(torch.bucketize(fractions, bounds, right=True), torch.arange(side))
