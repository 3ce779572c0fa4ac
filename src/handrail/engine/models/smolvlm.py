"""The connector of SmolVLM and Idefics3: each square of neighbouring patches becomes one token."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from handrail.engine.models.checkpoint import Config, WeightScope, unsupported
from handrail.engine.models.pictures import PictureError, Processed, TiledPicture, TileEncoder
from handrail.engine.models.projection import Adapted
from handrail.engine.models.vision import PlainNorm, VisionTransformer


class SmolVlmEncoder(TileEncoder):
    inputs = frozenset({"pixel_values", "pixel_attention_mask"})

    def __init__(self, config: Config, own: WeightScope) -> None:
        vision = config["vision_config"]
        self._tower = VisionTransformer(vision, own / "vision_model", vision["num_hidden_layers"])
        if not _has_ordered_positions(self._tower.side):
            raise unsupported("number of patches across a tile", self._tower.side)
        self._norm = PlainNorm(vision, own / "vision_model.post_layernorm")
        self._square: int = config["scale_factor"]
        self._side = self._tower.side // self._square
        self.placeholder = config["image_token_id"]
        self.placeholders = frozenset({self.placeholder})
        self.patch_pixels = vision["patch_size"]
        self.tile_pixels = self._tower.tile_pixels
        self.tile_patches = self._tower.row_count
        self.tile_tokens = self._side**2
        inputs, width = vision["hidden_size"] * self._square**2, config["text_config"]["hidden_size"]
        self._project = (own / "connector.modality_projection").project(inputs, bias=False, proj=width)

    def __call__(self, tiles: Sequence[Tensor], adapted: Adapted = ()) -> Tensor:
        patches = self._norm(self._tower(tiles, adapted), adapted)
        grid = patches.reshape(len(tiles) * self._side, self._square, self._side, self._square, -1)
        return self._project(grid.transpose(1, 2).reshape(len(tiles) * self.tile_tokens, -1), adapted)

    def _find_pictures(self, pixels: Tensor, processed: Processed) -> Iterator[TiledPicture]:
        """Nothing tells which tiles belong together. One of zeros only pads the batch."""
        masks = processed.get("pixel_attention_mask")
        if pixels.dim() != 5 or (masks is not None and masks.shape != pixels[:, :, 0].shape):
            raise PictureError("The pixel_values or their mask do not have the shape that the model takes.")
        for index, tile in enumerate(pixels.flatten(0, 1)):
            if tile.any():
                if masks is not None and not masks.flatten(0, 1)[index].gt(0).all():
                    raise PictureError("The pixel_attention_mask hides a part of a tile.")
                yield self.tile([tile])


def _has_ordered_positions(side: int) -> bool:
    """transformers finds a patch's position by fractions, and for a few sizes their rounding repeats some."""
    fractions, bounds = torch.arange(side) * (1 / torch.tensor(side)), torch.arange(1 / side, 1, 1 / side)
    return torch.equal(torch.bucketize(fractions, bounds, right=True), torch.arange(side))
