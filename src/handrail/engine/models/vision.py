"""The vision transformer: a SigLIP that sees one square tile."""

from torch import Tensor

from handrail.engine.models.checkpoint import Config, Parameters, require
from handrail.engine.ops.interface import Activation, Heads, LayerNorm, Ops
from handrail.engine.ops.reference import apply_prologue


class VisionLayer:
    def __init__(self, config: Config, own: Parameters, ops: Ops) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        attention, mlp = own / "self_attn", own / "mlp"
        qkv = attention.stack(width, bias=True, q_proj=width, k_proj=width, v_proj=width)
        self.qkv = ops.linear(*qkv, _norm(config, own / "layer_norm1"))
        self.merge = ops.linear(*attention.stack(width, bias=True, out_proj=width))
        self.up = ops.linear(*mlp.stack(width, bias=True, fc1=inner), _norm(config, own / "layer_norm2"))
        self.down = ops.linear(*mlp.stack(inner, bias=True, fc2=width), Activation.GELU_TANH)


class VisionTransformer:
    def __init__(self, config: Config, own: Parameters, ops: Ops) -> None:
        require(config, hidden_act="gelu_pytorch_tanh", num_channels=3)
        width, head_count, patch = config["hidden_size"], config["num_attention_heads"], config["patch_size"]
        self.tile_pixels: int = config["image_size"]
        self.side: int = self.tile_pixels // patch  # in patches
        self._patch = patch
        self._ops = ops
        self._heads = Heads(head_count, head_count, width // head_count)
        # A convolution whose stride is its size is a linear layer over each patch.
        patches = own / "embeddings.patch_embedding"
        kernel = patches.read("weight", width, 3, patch, patch).flatten(1)
        self._embed = ops.linear(kernel, patches.vector("bias", width))
        self._positions = own.read("embeddings.position_embedding.weight", self.side**2, width).float()
        self._layers = [
            VisionLayer(config, own / f"encoder.layers.{index}", ops)
            for index in range(config["num_hidden_layers"])
        ]
        self._final_norm = _norm(config, own / "post_layernorm")

    def __call__(self, tile: Tensor) -> Tensor:
        """[3, tile_pixels, tile_pixels] -> [side * side, width]"""
        grid = tile.reshape(3, self.side, self._patch, self.side, self._patch)
        patches = grid.permute(1, 3, 0, 2, 4).reshape(self.side**2, -1).contiguous()
        hidden = self._embed(patches, self._positions)
        for layer in self._layers:
            hidden = layer.merge(self._ops.attend_all(self._heads, layer.qkv(hidden)), hidden)
            hidden = layer.down(layer.up(hidden), hidden)
        return apply_prologue(self._final_norm, hidden)


def _norm(config: Config, own: Parameters) -> LayerNorm:
    width = config["hidden_size"]
    return LayerNorm(own.vector("weight", width), own.vector("bias", width), config["layer_norm_eps"])
