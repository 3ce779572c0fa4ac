"""The vision transformer, which sees square tiles. CLIP is SigLIP with a class token and a first norm."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from handrail.engine.models.checkpoint import Config, WeightScope, require, unsupported
from handrail.engine.models.projection import Adapted, NamedNorm, PlainWeight, gather_updates
from handrail.engine.ops.devices import upload
from handrail.engine.ops.interface import Activation, Heads, LayerNorm, TransformerLayer

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "quick_gelu": Activation.QUICK_GELU,
}


def read_activation(config: Config, option: str) -> Activation:
    if config[option] not in _ACTIVATIONS:
        raise unsupported(option, config[option])
    return _ACTIVATIONS[config[option]]


def _read_layer(config: Config, own: WeightScope) -> TransformerLayer:
    width, inner = config["hidden_size"], config["intermediate_size"]
    attention, mlp = own / "self_attn", own / "mlp"
    first_norm, second_norm = _norm(config, own / "layer_norm1"), _norm(config, own / "layer_norm2")
    return TransformerLayer(
        attention.project(width, first_norm, bias=True, q_proj=width, k_proj=width, v_proj=width).linear,
        attention.project(width, bias=True, out_proj=width).linear,
        mlp.project(width, second_norm, bias=True, fc1=inner).linear,
        mlp.project(inner, read_activation(config, "hidden_act"), bias=True, fc2=width).linear,
    )


class PlainNorm:
    """A layer norm whose result is needed as it is, and not only by the next matrix."""

    def __init__(self, config: Config, own: WeightScope) -> None:
        self._weight, self._bias = (own.plain(name, config["hidden_size"]) for name in ("weight", "bias"))
        self._epsilon: float = config["layer_norm_eps"]

    def __call__(self, rows: Tensor, adapted: Adapted) -> Tensor:
        weight, bias = self._weight(adapted), self._bias(adapted)
        return functional.layer_norm(rows, weight.shape, weight, bias, self._epsilon)


class VisionTransformer:
    """Its first `depth` layers, without the last norm."""

    def __init__(self, config: Config, own: WeightScope, depth: int, *, is_clip: bool = False) -> None:
        require(config, num_channels=3)
        width, head_count, patch = config["hidden_size"], config["num_attention_heads"], config["patch_size"]
        self.tile_pixels: int = config["image_size"]
        self.side: int = self.tile_pixels // patch  # in patches
        self.row_count = self.side**2 + is_clip
        self._patch = patch
        self._ops = own.ops
        self._heads = Heads(head_count, head_count, width // head_count)
        embeddings = own / "embeddings"
        self._embed = embeddings.project_patches("patch_embedding", width, 3, patch, patch, bias=not is_clip)
        self._positions = embeddings.plain("position_embedding.weight", self.row_count, width)
        self._opening: tuple[PlainWeight, PlainNorm] | None = None
        if is_clip:
            norm = PlainNorm(config, own / "pre_layrnorm")  # sic
            self._opening = embeddings.plain("class_embedding", width), norm
        self._layers = [_read_layer(config, own / f"encoder.layers.{index}") for index in range(depth)]
        for index in range(depth, config["num_hidden_layers"]):
            own.leave_unused(f"encoder.layers.{index}")

    def __call__(self, tiles: Sequence[Tensor], adapted: Adapted) -> Tensor:
        """[tiles, 3, tile_pixels, tile_pixels] -> [tiles * row_count, width]"""
        count, side, patch, positions = len(tiles), self.side, self._patch, self._positions(adapted)
        pixels = self._ops.place(torch.stack([upload(tile, positions.device) for tile in tiles]))
        grid = pixels[..., : side * patch, : side * patch].reshape(count, 3, side, patch, side, patch)
        patches = grid.permute(0, 2, 4, 1, 3, 5).reshape(count * side**2, -1).contiguous()
        hidden = self._embed(patches, adapted, positions[-(side**2) :].repeat(count, 1))
        if self._opening is not None:
            class_row, norm = self._opening
            first = (class_row(adapted) + positions[0]).expand(count, 1, -1)
            hidden = norm(torch.cat([first, hidden.view(count, side**2, -1)], dim=1).flatten(0, 1), adapted)
        attend = self._ops.full_attention(self._heads, self.row_count, count)
        return self._ops.run_layers(self._layers, hidden, attend, gather_updates(adapted, len(hidden)))


def _norm(config: Config, own: WeightScope) -> NamedNorm:
    width = config["hidden_size"]
    norm = LayerNorm(own.vector("weight", width), own.vector("bias", width), config["layer_norm_eps"])
    return NamedNorm(own.name, norm)
