"""SmolVLM's connector: each square of neighbouring patches becomes one token of the decoder."""

from torch import Tensor

from handrail.engine.models.checkpoint import Config, Parameters
from handrail.engine.models.vision import VisionTransformer
from handrail.engine.ops.interface import Ops


class SmolVlmEncoder:
    def __init__(self, config: Config, own: Parameters, ops: Ops) -> None:
        self._tower = VisionTransformer(config["vision_config"], own / "vision_model", ops)
        self._square: int = config["scale_factor"]
        self._side = self._tower.side // self._square
        self.placeholder: int = config["image_token_id"]
        self.tile_pixels = self._tower.tile_pixels
        self.tile_tokens = self._side**2
        inputs = config["vision_config"]["hidden_size"] * self._square**2
        connector = own / "connector.modality_projection"
        self._project = ops.linear(
            *connector.stack(inputs, bias=False, proj=config["text_config"]["hidden_size"])
        )

    def __call__(self, tile: Tensor) -> Tensor:
        grid = self._tower(tile).reshape(self._side, self._square, self._side, self._square, -1)
        return self._project(grid.transpose(1, 2).reshape(self.tile_tokens, -1))
