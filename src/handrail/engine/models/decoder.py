"""The text decoder: a Llama."""

import torch
from torch import Tensor

from handrail.engine.models.checkpoint import Config, Parameters, require
from handrail.engine.ops.interface import Activation, Attention, AttentionLayer, Heads, Ops, RmsNorm


class DecoderLayer:
    def __init__(self, config: Config, heads: Heads, own: Parameters, ops: Ops) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        query_width, kv_width = heads.query_count * heads.size, heads.kv_count * heads.size
        attention, attention_bias = own / "self_attn", config["attention_bias"]
        mlp, mlp_bias = own / "mlp", config["mlp_bias"]
        qkv = attention.stack(
            width, bias=attention_bias, q_proj=query_width, k_proj=kv_width, v_proj=kv_width
        )
        gate_up = mlp.stack(width, bias=mlp_bias, gate_proj=inner, up_proj=inner)
        self.qkv = ops.linear(*qkv, _norm(config, own / "input_layernorm"))
        self.merge = ops.linear(*attention.stack(query_width, bias=attention_bias, o_proj=width))
        self.gate_up = ops.linear(*gate_up, _norm(config, own / "post_attention_layernorm"))
        self.down = ops.linear(*mlp.stack(inner, bias=mlp_bias, down_proj=width), Activation.SILU_GATE)


class Decoder:
    def __init__(self, config: Config, own: Parameters, output: Parameters, ops: Ops) -> None:
        require(config, model_type="llama", hidden_act="silu")
        require(config["rope_parameters"], rope_type="default", partial_rotary_factor=1.0)
        self.context_tokens: int = config["max_position_embeddings"]
        self.vocabulary_size: int = config["vocab_size"]
        self.heads = Heads(config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"])
        table_shape = (self.vocabulary_size, config["hidden_size"])
        self._embeddings = own.read("embed_tokens.weight", *table_shape)
        self.layers = [
            DecoderLayer(config, self.heads, own / f"layers.{index}", ops)
            for index in range(config["num_hidden_layers"])
        ]
        self.attention_layers = [AttentionLayer() for _ in self.layers]
        self.logits = ops.linear(output.read("weight", *table_shape), None, _norm(config, own / "norm"))
        exponents = torch.arange(0, self.heads.size, 2) / self.heads.size
        self._frequencies: Tensor = 1 / config["rope_parameters"]["rope_theta"] ** exponents

    def embed(self, tokens: list[int]) -> Tensor:
        return self._embeddings[torch.tensor(tokens)].float()

    def rotary(self, positions: list[int]) -> Tensor:
        angles = torch.tensor(positions)[:, None] * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def __call__(self, hidden: Tensor, attend: Attention) -> Tensor:
        """hidden: [rows, width]. Pass the rows that need them on to `logits`."""
        for index, layer in enumerate(self.layers):
            hidden = layer.merge(attend(index, layer.qkv(hidden)), hidden)
            hidden = layer.down(layer.gate_up(hidden), hidden)
        return hidden


def _norm(config: Config, own: Parameters) -> RmsNorm:
    return RmsNorm(own.vector("weight", config["hidden_size"]), config["rms_norm_eps"])
