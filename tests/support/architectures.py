"""A small random model of any architecture of transformers, made by shrinking its default config.

Lengths shrink too, so that a prompt of 50 tokens crosses every window, chunk and threshold.
"""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
VOCABULARY = 128  # special tokens are below 3 or above 98
_LAYERS = 4
_MOST_PARAMETERS = 30 * 10**6
_DEPTH = r"(num_|n_)(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|depth|num_blocks"
_KV_HEADS = r"(swa_)?num_(global_)?(key_value|kv)_heads|kv_n_heads|num_query_groups"
_LAYER_NUMBERS = r".*(layers|layer_ids|idxs|indices|indexes)"
# The first pattern that matches a field's name gives the most that it may be. None leaves it as it is.
_LIMITS = {
    _DEPTH: _LAYERS,
    r".*(patch|image|crop|kernel|merge|pool\w*)_size|num_position_embeddings|mm_tokens_per_image": None,
    r".*vocab.*": VOCABULARY,
    r"original_max_position_embeddings": 40,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions|context_length": 160,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index|attn_layer_offset": 1,
    r"attn_layer_period|max_window_layers|num_kv_shared_layers|n_layers_per.*": 2,
    r".*(window|window_size|window_len|chunk_size|chunk_length)|local_attention|floor_scale|.*n_floor": 12,
    r"index_topk|indexer_budget|rel_extent|block_size": 12,
    r".*experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|n_group|num_expert_group|.*_n?_?groups": 2,
    r"topk_group": 1,
    r".*experts|zero_expert_num": 8,
    _KV_HEADS: 2,
    r"(mamba_)?d_head|dim_head": 16,
    r"mamba_(n|num)_heads": 8,
    r".*heads?(_per_layer)?": 4,
    r"rotary_dim": 8,
    r"time_step_rank|mamba_dt_rank": 4,  # a sixteenth of the width, as published
    r"query_pre_attn_scalar": 16,
    r"qk_head_dim|attention_head_dim": 32,
    r".*(head_dim|headdim|head_size)|d_kv|kv_channels|.*d_state|.*state_size|.*rank": 16,
    r"(out_|text_)?hidden_size|d_model|n_embd|emb(ed|edding)?_(dim|size)|word_embed_proj_dim|lru_width": 64,
    r"mamba_d_ssm|attention_hidden_size": 128,
    r".*(_size|_dim|_ff|_inner|_channels|_input|_multiple_of)(_mlp)?|dff": 32,
}
# What no rule gives: sizes that depend on one another, and mechanisms that the defaults leave off.
_SHARED_KV = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_HYBRID = ["linear_attention", "full_attention"] * 2
_STRETCHED = {"short_factor": [1.0, 1.5] * 4, "long_factor": [2.0, 5.0] * 4}
_LONGROPE = {"rope_parameters": {"rope_type": "longrope", **_STRETCHED}}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
_EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "num_hidden_layers": 4,
        "layer_types": None,
        "layer_rope_theta": None,
    },
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 32},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {
        **_SHARED_KV,
        "num_hidden_layers": 4,
        "intermediate_size": 32,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    },
    "gemma4_text": {**_SHARED_KV, "per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 2},
    "kolibri1_1": {"kv_source_layers": None, "index_pool_size": 32, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"attention_chunk_size": 32},
    "longcat_flash": {"num_layers": 2},  # each is two
    "mamba2": {"num_heads": 8},
    # Past that length its generate() drops the cache, but does not read the prompt again as Phi-3's does.
    "phi4_multimodal": {"original_max_position_embeddings": 160, "rope_parameters": None},
    "phi3": _LONGROPE,
    "qwen4_exp_text": _INDEXER,
    "rwkv": {"attention_hidden_size": 64},
    "xlstm": {"hidden_size": 512, "embedding_dim": 512, "num_hidden_layers": 2, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "mamba_d_state": 5},
    "zamba2": {
        "num_key_value_heads": 4,
        "mamba_headdim": 32,
        "time_step_min": 1e-9,  # transformers applies it to a prompt's tokens, but not to a reply's
        "kv_channels": 16,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "hybrid_layer_ids": [1, 3],
    },
}
# For fields that a default config leaves empty.
_MISSING = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2, "is_decoder": True}


def tiny_config(model_type, **options):
    """`options` replace fields of the shrunk config. A dict is merged into the one that is there."""
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind.from_dict(_merge(_shrink(kind().to_dict(), {}), copy.deepcopy(options)))


def tiny_model(model_type, *, sees=False, **options):
    """With eager attention, in float32. `sees` asks for the image-text model and not the causal one."""
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    config = tiny_config(model_type, **options)
    with torch.device("meta"):
        count = auto.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"It still has {count:,} parameters.")
    torch.manual_seed(0)
    return _randomise(auto.from_config(config, attn_implementation="eager", dtype=torch.float32))


def tiny_encoder(model_type, *, auto=transformers.AutoModel, pixels=None, **options):
    """Of T5 only the encoder. `pixels` is the side of a picture."""
    config = tiny_config(model_type, is_decoder=False, **options)
    if pixels:
        getattr(config, "vision_config", config).update({"image_size": pixels, "patch_size": 8})
    auto = transformers.AutoModelForTextEncoding if config.is_encoder_decoder else auto
    torch.manual_seed(0)
    return _randomise(auto.from_config(config, attn_implementation="eager", dtype=torch.float32))


def _randomise(model):
    """transformers starts norms at one and all else near zero, where a wrong formula would not show."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.dim() < 2:
            tensor += 0.2 * min(float(tensor.abs().mean()) or 1, 1) * torch.randn(tensor.shape)
        else:
            inputs = tensor.shape[-1] if "expert" in name else tensor[0].numel()
            tensor.normal_(std=inputs**-0.5)
    return model.eval().requires_grad_(False)


def _shrink(fields, tokens):
    """tokens: the new numbers of special tokens, which all parts of a config share."""
    fields = _drop_layers(fields)
    small = {name: _shrink_field(name, value, tokens) for name, value in fields.items()}
    for name, value in fields.items():
        if re.fullmatch(_KV_HEADS, str(name)) and value and value == fields.get("num_attention_heads"):
            small[name] = small["num_attention_heads"]
    small |= {name: value for name, value in _MISSING.items() if not fields.get(name, True)}
    return _merge(small, copy.deepcopy(_EXCEPTIONS.get(fields.get("model_type"), {})))


def _shrink_field(name, value, tokens):
    if isinstance(value, dict):
        return _shrink(value, tokens)
    if type(value) is int and re.search(r"token_(id|index)", str(name)):
        return value if value < 3 else tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
    if type(value) is float and re.search(r"soft_?cap", str(name)):  # small scores would not reach it
        return min(value, 2.0)
    if isinstance(value, list | tuple) and not re.fullmatch(_LAYER_NUMBERS, str(name)):
        return type(value)(_shrink_field(name, one, tokens) for one in value)
    limit = next((most for pattern, most in _LIMITS.items() if re.fullmatch(pattern, str(name))), None)
    return (
        min(value, limit) if type(value) is int and limit and not re.fullmatch(_DEPTH, str(name)) else value
    )


def _drop_layers(fields):
    """Keeps the first layer of each kind, and the last."""
    depths = {n: v for n, v in fields.items() if re.fullmatch(_DEPTH, str(n)) and type(v) is int}
    if (depth := max(depths.values(), default=0)) <= _LAYERS:
        return fields
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple)}
    columns = {name: value for name, value in lists.items() if len(value) == depth}
    numbers = {
        name: value
        for name, value in lists.items()
        if re.fullmatch(_LAYER_NUMBERS, str(name)) and all(type(one) is int for one in value)
        if name not in columns or len(set(value)) == depth
    }
    traits = [[str(one) for one in column] for column in columns.values() if len({*map(str, column)}) < 5]
    traits += [[layer in chosen for layer in range(depth)] for chosen in numbers.values()]
    kinds = list(zip(*traits, strict=True))
    kept = {depth - 1, *map(kinds.index, kinds)}
    kept = sorted([*kept, *(one for one in range(depth) if one not in kept)][: max(len(kept), _LAYERS)])
    changed = dict.fromkeys(depths, len(kept))
    changed |= {name: type(column)(column[one] for one in kept) for name, column in columns.items()}
    changed |= {name: [kept.index(one) for one in own if one in kept] for name, own in numbers.items()}
    if own := fields.get("per_layer_config"):
        changed["per_layer_config"] = {kept.index(int(n)): one for n, one in own.items() if int(n) in kept}
    return fields | changed


def _merge(fields, changes):
    return fields | {
        name: _merge(fields[name], value)
        if isinstance(value, dict) and isinstance(fields.get(name), dict) and name != "per_layer_config"
        else value
        for name, value in changes.items()
    }
