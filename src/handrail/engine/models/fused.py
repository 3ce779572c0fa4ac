"""The decoder whose layers run as one operation, with no Python between them.

It is for Llama, Mistral, Qwen2 and Qwen3, which differ only in biases, windows and norms over heads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from handrail.engine.blocks import Span
from handrail.engine.models.checkpoint import Config, WeightScope, require, unsupported
from handrail.engine.models.decoder import Decoder, Forward, PackedBatch
from handrail.engine.models.projection import Adapted, NamedNorm, among_rows, gather_updates
from handrail.engine.models.rotary import Rotary
from handrail.engine.ops.devices import take_rows
from handrail.engine.ops.interface import (
    CAPTURED_ROWS,
    Activation,
    AdaptedLayers,
    Attention,
    AttentionLayer,
    Heads,
    KvCache,
    RmsNorm,
    RowFunction,
    TransformerLayer,
    Updates,
)

DECODER_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_LOGIT_ROWS = 256  # at a time: those of a GPU's whole step would take gigabytes


@dataclass(frozen=True, slots=True)
class _DecoderTraits:
    windows: list[int | None]  # for each layer
    qkv_bias: bool = False
    merge_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False


def _read_traits(config: Config) -> _DecoderTraits:
    layers, bias = config["num_hidden_layers"], config.get("attention_bias", False)
    match config["model_type"]:
        case "llama":
            require(config, sliding_window=None, layer_types=None)
            return _DecoderTraits([None] * layers, bias, bias, config["mlp_bias"])
        case "mistral":
            require(config, layer_types=None)
            return _DecoderTraits([config["sliding_window"]] * layers)
        case "qwen2":
            return _DecoderTraits(_windows_by_layer(config), qkv_bias=True)
        case "qwen3":
            return _DecoderTraits(_windows_by_layer(config), bias, bias, head_norms=True)
        case other:
            raise unsupported("architecture", other)


def _windows_by_layer(config: Config) -> list[int | None]:
    windows = {"full_attention": None, "sliding_attention": config["sliding_window"]}
    if unknown := set(config["layer_types"]) - windows.keys():
        raise unsupported("layer_types", min(unknown))
    return [windows[kind] for kind in config["layer_types"]]


def _read_layer(config: Config, traits: _DecoderTraits, heads: Heads, own: WeightScope) -> TransformerLayer:
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries, kv = heads.query_count * heads.size, heads.kv_count * heads.size
    attention, mlp = own / "self_attn", own / "mlp"
    first_norm = _norm(config, own / "input_layernorm", width)
    second_norm = _norm(config, own / "post_attention_layernorm", width)
    return TransformerLayer(
        attention.project(
            width, first_norm, bias=traits.qkv_bias, q_proj=queries, k_proj=kv, v_proj=kv
        ).linear,
        attention.project(queries, bias=traits.merge_bias, o_proj=width).linear,
        mlp.project(width, second_norm, bias=traits.mlp_bias, gate_proj=inner, up_proj=inner).linear,
        mlp.project(inner, Activation.SILU_GATE, bias=traits.mlp_bias, down_proj=width).linear,
    )


class FusedDecoder(Decoder):
    description = "fused layers"

    def __init__(self, config: Config, own: WeightScope, root: WeightScope, *, tied: bool) -> None:
        traits = _read_traits(config)
        require(config, hidden_act="silu", is_causal=True, attention_chunk_size=None)
        width, head_count = config["hidden_size"], config["num_attention_heads"]
        head_size = config.get("head_dim") or width // head_count
        self.heads = Heads(head_count, config["num_key_value_heads"], head_size)
        self.rotary = Rotary(config, head_size)
        self.context_tokens = self.rotary.context_tokens
        self.token_bytes = config["num_hidden_layers"] * own.ops.token_bytes(self.heads)
        self.is_batch_invariant = own.ops.is_batch_invariant
        embeddings = own.read("embed_tokens.weight", config["vocab_size"], width).to(own.ops.device)
        # The largest matrix is read while there is still room for it in floats.
        output = root.output_layer("lm_head", embeddings, _norm(config, own / "norm", width), tied=tied)
        super().__init__(own.ops, (own / "embed_tokens").name, embeddings, output, is_tied=tied)
        layers = [own / f"layers.{index}" for index in range(config["num_hidden_layers"])]
        self.layers = [_read_layer(config, traits, self.heads, layer) for layer in layers]
        norms = ("self_attn.q_norm", "self_attn.k_norm") if traits.head_norms else ()
        self._head_norm_names = [[f"{layer.prefix}{name}.weight" for name in norms] for layer in layers]
        own.inventory.plain.update({name: own.role for names in self._head_norm_names for name in names})
        self.attention_layers = [
            AttentionLayer(window, *(_rms_norm(config, layer / name, head_size) for name in norms))
            for window, layer in zip(traits.windows, layers, strict=True)
        ]

    def start(self, block_count: int, step_tokens: int, state_count: int = 1) -> Forward:
        cache = self.ops.kv_cache(self.heads, self.attention_layers, block_count)
        run: RowFunction = self._run_all
        if step_tokens:
            example = cache.attention([Span(0, 1, [0])], self.rotary([0]))
            linears = [linear for layer in self.layers for linear in layer]
            run = self.ops.capture(run, [self.ops.place(self.embeddings[:1])], [example], linears)
        return partial(self._forward, cache, run)

    def call_each_layer(self, batch: PackedBatch) -> None:
        blocks = sum(len(span.blocks) for span in batch.spans)
        hidden, rotary = self.embed(self.upload_tokens(batch), batch), self.rotary(batch.positions)
        for (qkv, merge, up, down), layer in zip(self.layers, self.attention_layers, strict=True):
            attend = self.ops.kv_cache(self.heads, [layer], blocks).attention(batch.spans, rotary)
            hidden = merge(attend(0, qkv(hidden)), hidden)
            hidden = down(up(hidden), hidden)

    def _forward(self, cache: KvCache, run: RowFunction, batch: PackedBatch) -> Iterator[Tensor]:
        head_norms = self._adapt_attention(batch.adapted, len(batch.tokens))
        attend = cache.attention(batch.spans, self.rotary(batch.positions), head_norms)
        hidden = self.embed(self.upload_tokens(batch), batch)
        for rows, embeddings in batch.pictures:
            hidden[rows] = embeddings
        if len(batch.wanted) == len(hidden) or (self.ops.is_asynchronous and len(hidden) <= CAPTURED_ROWS):
            hidden = take_rows(
                run([hidden], [attend], gather_updates(batch.adapted, len(hidden))), batch.wanted
            )
        else:
            hidden = self._run_some(hidden, attend, batch.adapted, batch.wanted)
        return (
            row
            for first in range(0, len(hidden), _LOGIT_ROWS)
            for own in [slice(first, first + _LOGIT_ROWS)]
            for row in self.logits_by_row(hidden[own], among_rows(batch.adapted, batch.wanted[own]))
        )

    def _adapt_attention(self, adapted: Adapted, row_count: int) -> AdaptedLayers:
        changing = [one for one in adapted if one.adapter.plain]
        layers = {}
        for index, names in enumerate(self._head_norm_names if changing else ()):
            if any(name in one.adapter.plain for name in names for one in changing):
                layer = self.attention_layers[index]
                query, key = (
                    _norm_by_row(norm, name, changing, row_count)
                    for norm, name in zip((layer.query_norm, layer.key_norm), names, strict=True)
                )
                layers[index] = replace(layer, query_norm=query, key_norm=key)
        return layers

    def _run_all(self, inputs: Sequence[Tensor], attentions: Sequence[Attention], updates: Updates) -> Tensor:
        return self.ops.run_layers(self.layers, inputs[0], attentions[0], updates)

    def _run_some(self, hidden: Tensor, attend: Attention, adapted: Adapted, wanted: list[int]) -> Tensor:
        """Returns the wanted rows. The others end with the last layer's attention."""
        updates = gather_updates(adapted, len(hidden))
        *earlier, (qkv, merge, up, down) = self.layers
        hidden = self.ops.run_layers(earlier, hidden, attend, updates)
        mixed = attend(len(earlier), qkv(hidden, None, updates.get(qkv, ())))
        updates = gather_updates(among_rows(adapted, wanted), len(wanted))
        hidden = take_rows(hidden, wanted)
        if not wanted:
            return hidden
        hidden = merge(take_rows(mixed, wanted), hidden, updates.get(merge, ()))
        return down(up(hidden, None, updates.get(up, ())), hidden, updates.get(down, ()))


def _norm_by_row(norm: RmsNorm | None, name: str, adapted: Adapted, row_count: int) -> RmsNorm:
    assert norm is not None
    weights = norm.weight.cpu().repeat(row_count, 1)
    for one in adapted:
        if name in one.adapter.plain:
            weights[one.first : one.end] = one.adapter.plain[name]
    return RmsNorm(weights, norm.epsilon)


def _norm(config: Config, own: WeightScope, size: int) -> NamedNorm:
    return NamedNorm(own.name, _rms_norm(config, own, size))


def _rms_norm(config: Config, own: WeightScope, size: int) -> RmsNorm:
    return RmsNorm(own.vector("weight", size), config["rms_norm_eps"])
