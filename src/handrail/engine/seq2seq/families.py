"""Reads a transformers model's own modules into a network: Whisper, BART and its kin, and T5.

The encoders are not traced as in `engine.encoders`. A traced layer of T5, Marian or Whisper has more tasks,
and a traced pass cannot stop between layers for the decoder's steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.models.checkpoint import unsupported
from handrail.engine.ops.interface import (
    Activation,
    AttentionLayer,
    Heads,
    LayerNorm,
    Linear,
    Ops,
    Prologue,
    RmsNorm,
    Role,
)
from handrail.engine.seq2seq.stacks import Embed, Sublayer, SublayerStack

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gated-gelu_new": Activation.GELU_TANH_GATE,
    "gated-silu": Activation.SILU_GATE,
}


@dataclass(frozen=True, slots=True)
class Seq2SeqParts:
    encoder: SublayerStack
    decoder: SublayerStack
    cross_projections: Sequence[Linear]  # for each layer of the decoder, to its keys and values
    output: Linear


def read_parts(model: Any, ops: Ops) -> Seq2SeqParts:
    kind = type(model)
    if not kind.__module__.startswith("transformers.") or kind.__name__ not in ARCHITECTURES:
        raise unsupported("architecture", kind.__name__)
    if odd := {(one.dtype, one.device.type) for one in model.parameters()} - {(torch.float32, "cpu")}:
        raise unsupported("type and device", str(odd.pop()))
    with torch.no_grad():
        return ARCHITECTURES[kind.__name__](model, ops)


def _join(ops: Ops, role: Role, prologue: Prologue, *layers: Any) -> Linear:
    if odd := [layer for layer in layers if type(layer) is not nn.Linear]:
        raise unsupported("linear layers", type(odd[0]).__name__)
    biases = [torch.zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
    return ops.linear(torch.cat([layer.weight for layer in layers]), torch.cat(biases), prologue, role)


def _role(*, is_decoder: bool) -> Role:
    """An encoder's time goes to arithmetic and not to reading, so four bits would only cost it accuracy."""
    return Role.DECODER if is_decoder else Role.VISION


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise unsupported("activation", name)
    return _ACTIVATIONS[name]


def _layer_norm(module: Any) -> LayerNorm | None:
    return module and LayerNorm(module.weight.clone(), module.bias.clone(), module.eps)


def _read_bart(model: Any, ops: Ops, *, norms_first: bool) -> Seq2SeqParts:
    """Whisper has the same layers."""
    encoder, decoder = model.get_encoder(), model.get_decoder()
    is_whisper = model.main_input_name == "input_features"
    embed = _embed_frames(encoder, ops) if is_whisper else _embed_tokens(encoder, scales=True)
    last_norm, output_norm = (_layer_norm(getattr(one, "layer_norm", None)) for one in (encoder, decoder))
    crosses = [layer.encoder_attn for layer in decoder.layers]
    bias = None if is_whisper else model.final_logits_bias[0].clone()
    return Seq2SeqParts(
        _read_bart_stack(encoder, ops, embed, norms_first),
        _read_bart_stack(decoder, ops, _embed_tokens(decoder, scales=not is_whisper), norms_first),
        [_join(ops, Role.VISION, last_norm, one.k_proj, one.v_proj) for one in crosses],
        ops.linear(model.get_output_embeddings().weight.detach(), bias, output_norm, Role.OUTPUT),
    )


def _read_bart_stack(stack: Any, ops: Ops, embed: Embed, norms_first: bool) -> SublayerStack:
    is_decoder, first = hasattr(stack.layers[0], "encoder_attn"), stack.layers[0].self_attn
    join = partial(_join, ops, _role(is_decoder=is_decoder))
    activation = _activation(stack.config.activation_function)

    def pair(module: Any, inward: list[Any], prologue: Prologue, outward: Any) -> Sublayer:
        before, after = (_layer_norm(module), None) if norms_first else (None, _layer_norm(module))
        return Sublayer.of(join(before, *inward), join(prologue, outward), after)

    def read(layer: Any) -> list[Sublayer]:
        own, cross = layer.self_attn, getattr(layer, "encoder_attn", None)
        return [
            pair(layer.self_attn_layer_norm, [own.q_proj, own.k_proj, own.v_proj], None, own.out_proj),
            *([pair(layer.encoder_attn_layer_norm, [cross.q_proj], None, cross.out_proj)] if cross else []),
            pair(layer.final_layer_norm, [layer.fc1], activation, layer.fc2),
        ]

    heads = Heads(first.num_heads, first.num_heads, first.head_dim)
    return SublayerStack(embed, [read(layer) for layer in stack.layers], heads, AttentionLayer())


def _embed_tokens(stack: Any, *, scales: bool) -> Embed:
    tokens, norm = stack.embed_tokens, getattr(stack, "layernorm_embedding", nn.Identity())
    scale = getattr(stack, "embed_scale", 1.0) if scales else 1.0  # others' embeddings scale themselves
    positions = stack.embed_positions.weight[getattr(stack.embed_positions, "offset", 0) :].clone()

    def embed(ids: Tensor, start: int) -> Tensor:
        if (end := start + ids.shape[1]) > len(positions):
            raise HandrailError(
                f"{end} tokens are more than the model's {len(positions)}.", ErrorCode.TOO_LONG
            )
        rows: Tensor = norm(tokens(ids) * scale + positions[start:end])
        return rows.flatten(0, 1)

    return embed


def _embed_frames(encoder: Any, ops: Ops) -> Embed:
    """A convolution is a linear layer over each frame with its two neighbours."""
    positions, bins = encoder.embed_positions.weight.clone(), encoder.conv1.in_channels
    first, second = (
        ops.linear(one.weight.transpose(1, 2).flatten(1), one.bias.clone(), prologue, role)
        for one, prologue, role in (
            (encoder.conv1, None, Role.ROUTER),  # it is small, and bytes would blur quiet frequencies
            (encoder.conv2, Activation.GELU, Role.VISION),
        )
    )

    def with_neighbours(frames: Tensor, stride: int) -> Tensor:
        width, padded = frames.shape[1], functional.pad(frames, (0, 0, 1, 1))
        return padded.flatten().unfold(0, 3 * width, stride * width).contiguous()

    def embed(features: Tensor, start: int) -> Tensor:
        if features.shape != (1, bins, 2 * len(positions)) or features.dtype != torch.float32:
            raise unsupported("features", f"{features.dtype} {list(features.shape[1:])}")
        rows = second(with_neighbours(first(with_neighbours(features[0].T, 1)), 2))
        return functional.gelu(rows).add_(positions)

    return embed


def _read_t5(model: Any, ops: Ops) -> Seq2SeqParts:
    config, crosses = model.config, [block.layer[1].EncDecAttention for block in model.decoder.block]
    is_scaled = config.model_type == "t5" and config.scale_decoder_outputs
    output_norm = _rms_norm(model.decoder.final_layer_norm, config.d_model**-0.5 if is_scaled else 1)
    return Seq2SeqParts(
        _read_t5_stack(model.encoder, ops),
        _read_t5_stack(model.decoder, ops),
        [_join(ops, Role.VISION, _rms_norm(model.encoder.final_layer_norm), one.k, one.v) for one in crosses],
        ops.linear(model.lm_head.weight.detach(), None, output_norm, Role.OUTPUT),
    )


def _rms_norm(module: Any, scale: float = 1) -> RmsNorm:
    return RmsNorm(module.weight * scale, module.variance_epsilon)


def _read_t5_stack(stack: Any, ops: Ops) -> SublayerStack:
    config, tokens = stack.config, stack.embed_tokens
    join = partial(_join, ops, _role(is_decoder=config.is_decoder))
    activation = _activation("gated-" * config.is_gated_act + config.dense_act_fn)

    def read(part: Any) -> Sublayer:
        norm = _rms_norm(part.layer_norm)
        if own := getattr(part, "SelfAttention", None):
            return Sublayer.of(join(norm, own.q, own.k, own.v), join(None, own.o))
        if cross := getattr(part, "EncDecAttention", None):
            return Sublayer.of(join(norm, cross.q), join(None, cross.o))
        dense = part.DenseReluDense
        inward = (dense.wi_0, dense.wi_1) if config.is_gated_act else (dense.wi,)
        return Sublayer.of(join(norm, *inward), join(activation, dense.wo))

    # All layers take the first's bias, which is the same for all distances beyond `reach`.
    reach = config.relative_attention_max_distance
    bias = stack.block[0].layer[0].SelfAttention.compute_bias(reach + 1, 2 * reach + 1)[0, :, reach]
    return SublayerStack(
        lambda ids, start: tokens(ids).flatten(0, 1),
        [[read(part) for part in block.layer] for block in stack.block],
        Heads(config.num_heads, config.num_heads, config.d_kv),
        AttentionLayer(scale=1.0, distance_bias=bias.contiguous()),
    )


ARCHITECTURES: dict[str, Callable[[Any, Ops], Seq2SeqParts]] = {
    "WhisperForConditionalGeneration": partial(_read_bart, norms_first=True),
    "MBartForConditionalGeneration": partial(_read_bart, norms_first=True),
    "PegasusForConditionalGeneration": partial(_read_bart, norms_first=True),
    "BartForConditionalGeneration": partial(_read_bart, norms_first=False),
    "MarianMTModel": partial(_read_bart, norms_first=False),
    "T5ForConditionalGeneration": _read_t5,
    "MT5ForConditionalGeneration": _read_t5,
}
