"""The connectors of LLaVA, which sees one tile, and of LLaVA-NeXT, which sees an overview and a grid."""

import re
from collections.abc import Iterator, Sequence
from math import prod

import torch
from torch import Tensor

from handrail.engine.models.checkpoint import Config, WeightScope, require, unsupported
from handrail.engine.models.pictures import PictureError, Processed, TiledPicture, TileEncoder
from handrail.engine.models.projection import Adapted
from handrail.engine.models.vision import VisionTransformer, read_activation

# Files keep the names of older versions of transformers; a live model has those on the right.
_RENAMINGS = (
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?language_model\.(model\.)?", "model.language_model."),
    (r"^(model\.)?vision_tower\.(vision_model\.)?", "model.vision_tower."),
    (r"^(?=multi_modal_projector\.|image_newline)", "model."),
)


def current_name(name: str) -> str:
    for old, new in _RENAMINGS:
        name = re.sub(old, new, name)
    return name


class LlavaEncoder(TileEncoder):
    inputs = frozenset({"pixel_values"})

    def __init__(self, config: Config, own: WeightScope) -> None:
        vision, layer = config["vision_config"], config["vision_feature_layer"]
        if vision["model_type"] not in ("clip_vision_model", "siglip_vision_model"):
            raise unsupported("vision tower", vision["model_type"])
        if not isinstance(layer, int):
            raise unsupported("vision_feature_layer", layer)
        require(config["text_config"], logits_scaling=1.0)
        depth = layer % (vision["num_hidden_layers"] + 1)  # 0 is the embeddings, and -1 the last layer
        is_clip = vision["model_type"] == "clip_vision_model"
        self._tower = VisionTransformer(vision, own / "vision_tower", depth, is_clip=is_clip)
        own.leave_unused("vision_tower.head")
        own.leave_unused("vision_tower.post_layernorm")
        self._first_row = int(config["vision_feature_select_strategy"] == "default")
        self.placeholder = config["image_token_index"]
        self.placeholders = frozenset({self.placeholder})
        self.patch_pixels = vision["patch_size"]
        self.tile_pixels = self._tower.tile_pixels
        self.tile_patches = self._tower.row_count
        self.tile_tokens = self.tile_patches - self._first_row
        projector, width = own / "multi_modal_projector", config["text_config"]["hidden_size"]
        bias, activation = (
            config["multimodal_projector_bias"],
            read_activation(config, "projector_hidden_act"),
        )
        self._widen = projector.project(vision["hidden_size"], bias=bias, linear_1=width)
        self._mix = projector.project(width, activation, bias=bias, linear_2=width)

    def __call__(self, tiles: Sequence[Tensor], adapted: Adapted = ()) -> Tensor:
        patches = self._tower(tiles, adapted).view(len(tiles), self.tile_patches, -1)[:, self._first_row :]
        return self._mix(self._widen(patches.flatten(0, 1).contiguous(), adapted), adapted)

    def _find_pictures(self, pixels: Tensor, processed: Processed) -> Iterator[TiledPicture]:
        if pixels.dim() != 4:
            raise PictureError("The model takes one tile for each image.")
        return (self.tile([tile]) for tile in pixels)


class LlavaNextEncoder(LlavaEncoder):
    inputs = frozenset({"pixel_values", "image_sizes"})

    def __init__(self, config: Config, own: WeightScope) -> None:
        # The grid needs one row for each patch, and no more.
        is_clip = config["vision_config"]["model_type"] == "clip_vision_model"
        require(config, vision_feature_select_strategy="default" if is_clip else "full")
        super().__init__(config, own)
        self.separator = own.ops.place(own.vector("image_newline", config["text_config"]["hidden_size"]))
        self._canvases: list[list[int]] = config["image_grid_pinpoints"]

    def _find_pictures(self, pixels: Tensor, processed: Processed) -> Iterator[TiledPicture]:
        """The images' tiles come end to end, or padded to the same number."""
        sizes = torch.as_tensor(processed.get("image_sizes", [])).tolist()
        counts = [1 + prod(self._choose_grid(*size)) for size in sizes]
        if pixels.dim() == 4:
            groups = list(pixels.split(counts)) if sum(counts) == len(pixels) else []
        else:
            groups = [padded[:count] for padded, count in zip(pixels, counts, strict=False)]
        if not groups or list(map(len, groups)) != counts:
            raise PictureError("The image_sizes do not fit the pixel_values.")
        return (self.tile(list(tiles), *size) for tiles, size in zip(groups, sizes, strict=True))

    def _choose_grid(self, height: int, width: int) -> list[int]:
        """The tiles down and across."""
        from transformers.image_processing_utils import select_best_resolution  # slow, and needs Pillow

        return [side // self.tile_pixels for side in select_best_resolution((height, width), self._canvases)]

    def layout(self, tile_count: int, height: int, width: int) -> Tensor:
        """The overview, then the grid's patches line by line without the padding, each line closed."""
        overview = torch.arange(self.tile_tokens)
        if tile_count == 1:
            return torch.cat([overview, torch.tensor([-1])])
        down, across = self._choose_grid(height, width)
        side = self._tower.side
        tiles = torch.arange(self.tile_tokens, tile_count * self.tile_tokens).view(down, across, side, side)
        lines = tiles.transpose(1, 2).reshape(down * side, across * side)
        if width / height > across / down:
            lines = _trim(lines, height * (lines.shape[1] / width))
        else:
            lines = _trim(lines.T, width * (lines.shape[0] / height)).T
        return torch.cat([overview, torch.cat([lines, torch.full((len(lines), 1), -1)], dim=1).flatten()])


def _trim(lines: Tensor, filled: float) -> Tensor:
    margin = (len(lines) - int(round(filled, 7))) // 2
    return lines[margin : len(lines) - margin]
