"""A small random image-text model of any architecture, with the processor that transformers has for it."""

import inspect
import re
from collections import Counter

import tokenizers
import torch
import transformers
from PIL import Image
from transformers.models.auto import image_processing_auto, processing_auto, video_processing_auto

from tests.support.architectures import VOCABULARY, tiny_config, tiny_model

_KINDS = {
    "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING,
    "video_processor": video_processing_auto.VIDEO_PROCESSOR_MAPPING,
}
_LETTERS = " \nabcdefghijklmnopqrstuvwxyz0123456789.,:?<>"
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'image' %}IMAGE"
    "{% elif part.type == 'video' %}VIDEO{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def _side(pixels):
    return {"height": pixels, "width": pixels}


_CANVASES = [[56, 112], [112, 56], [112, 112]]
_FEW_PIXELS = {"size": {"shortest_edge": 56**2, "longest_edge": 168**2}}
# Where the defaults of a config and of its processor disagree, or a picture would take too long.
_SMALL = {"vision_config": {"image_size": 64, "patch_size": 8}}
_FOUR_PATCHES = {"vision_config": {"image_size": 56, "patch_size": 14}}
_CLIP_LLAVAS = ("llava", "llava_next", "llava_next_video", "vipllava")
_WINDOWS = {"vision_config": {"window_size": 64}}


def _rotary(*sections):
    """How a head's frequencies are shared among the axes of a position."""
    return {"text_config": {"rope_parameters": {"mrope_section": list(sections)}}}


_CONFIGS = {
    **dict.fromkeys(("deepseek_vl", "idefics3", "smolvlm"), _SMALL),
    **dict.fromkeys(("exaone4_5", "hyperclovax_vision_v2", "ovis2_5"), _WINDOWS),
    **dict.fromkeys(("glm46v", "glm4v", "glm_ocr", "paddleocr_vl", "qwen2_vl"), _rotary(2, 3, 3)),
    "llava": _FOUR_PATCHES,
    "vipllava": {**_FOUR_PATCHES, "vision_feature_layers": [-2, 1]},
    **{
        key: {**_FOUR_PATCHES, "image_grid_pinpoints": _CANVASES}
        for key in ("llava_next", "llava_next_video", "llava_onevision")
    },
    "aya_vision": _FOUR_PATCHES,
    "ernie4_5_vl_moe": _rotary(3, 3, 2),
    "gemma3": {**_SMALL, "mm_tokens_per_image": 16},
    "gemma4": {
        "text_config": {"use_bidirectional_attention": "vision"},
        "vision_config": {
            "model_type": "gemma4_vision",
            "hidden_size": 64,
            "intermediate_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "head_dim": 16,
            "position_embedding_size": 64,
        },
    },
    "glm4v_moe": _rotary(2, 1, 1),
    "internvl": {"vision_config": {"image_size": [56, 56]}},
    "janus": {"vision_config": {**_SMALL["vision_config"], "projection_dim": 64}},
    "kimi_k25": {"projection_hidden_size": 64},
    "muse_glimmer": {"out_hidden_size": 256},
    "qwen2_5_vl": _rotary(2, 3, 3) | _WINDOWS,
}
_SQUARE = {"size": {"shortest_edge": 56}, "crop_size": _side(56), "image_grid_pinpoints": _CANVASES}
_PARTS = {
    **{
        key: {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
        for key in ("idefics3", "smolvlm")
    },
    **dict.fromkeys(_CLIP_LLAVAS, _SQUARE),
    "aya_vision": {"max_patches": 3},
    "gemma4": {"max_soft_tokens": 70},
    "internvl": {"size": _side(56), "max_patches": 3},
    "llava_onevision": {"image_grid_pinpoints": _CANVASES},
    "llava_onevision1_5": {"temporal_patch_size": 1},
}
_PROCESSORS = {
    **{key: {"num_image_tokens": 64} for key in ("deepseek_vl", "janus")},
    **{key: {"image_seq_len": 16} for key in ("idefics3", "smolvlm")},
    **{key: {"num_additional_image_tokens": 1} for key in _CLIP_LLAVAS},
    "aya_vision": {"img_size": 56, "patch_size": 28},
    "gemma3": {"image_seq_length": 16},
    "vipllava": {"num_additional_image_tokens": 0},
    "internvl": {"image_seq_length": 4},
    "llava_onevision": {"num_image_tokens": 16},
}
# Checkpoints of these name the processor of another architecture.
_DONORS = {"cosmos3_omni": "qwen3_vl", "glm4v_moe": "glm4v", "glm_ocr": "glm46v", "qwen3_vl_moe": "qwen3_vl"}


def tiny_seeing(model_type, **options):
    """The model and its processor. `options` are those of `tiny_config`."""
    options = _CONFIGS.get(model_type, {}) | options
    if "text_config" in transformers.CONFIG_MAPPING[model_type].sub_configs:
        options["text_config"] = {"max_position_embeddings": 8192, **options.get("text_config", {})}
    config = tiny_config(model_type, **options)
    processor = _make_processor(model_type, config)
    model = tiny_model(model_type, sees=True, **(_find_tokens(config, processor) | options))
    if model_type == "gemma4":  # it does not scale its scores, so gains of one would make attention chaotic
        for name, weight in model.named_parameters():
            weight *= 0.25 if name.endswith("q_norm.weight") else 1
    return model, processor


def save_tiny_seeing(folder, model_type, **options):
    model, processor = tiny_seeing(model_type, **options)
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def _make_processor(model_type, config):
    family = transformers.CONFIG_MAPPING[_DONORS.get(model_type, model_type)]
    kind = processing_auto.PROCESSOR_MAPPING[family]
    geometry, parts = _read_geometry(config), {}
    for name in kind.get_attributes():
        if name == "tokenizer":
            parts[name] = _make_tokenizer(kind)
        elif name in _KINDS:
            parts[name] = _make_part(name, family, geometry, _PARTS.get(model_type, {}))
        else:
            parts[name] = transformers.FEATURE_EXTRACTOR_MAPPING[family]()
    accepted = inspect.signature(kind.__init__).parameters
    own = {name: value for name, value in geometry.items() if name in accepted}
    processor = kind(**parts, **(own | _PROCESSORS.get(model_type, {})))
    image, video = str(processor.image_token), str(getattr(processor, "video_token", ""))
    if hasattr(processor, "video_start_id"):
        ends = processor.tokenizer.convert_ids_to_tokens([processor.video_start_id, processor.video_end_id])
        video = video.join(ends)
    elif model_type.startswith("qwen3"):  # as published; its processor replaces a video's marks as well
        image, video = (
            one.join([processor.vision_start_token, processor.vision_end_token]) for one in (image, video)
        )
    template = _TEMPLATE
    if model_type == "llava_onevision":  # the published one also puts images first
        template = template.replace("in message.content %}", "in message.content | sort(attribute='type') %}")
    processor.chat_template = template.replace("IMAGE", image).replace("VIDEO", video)
    return processor


def _read_geometry(config):
    fields = {**config.to_dict(), **(config.to_dict().get("vision_config") or {})}
    names = ("patch_size", "temporal_patch_size", "spatial_merge_size", "vision_feature_select_strategy")
    found = {name: fields[name] for name in (*names, "image_size") if type(fields.get(name)) in (int, str)}
    return found | ({"merge_size": found["spatial_merge_size"]} if "spatial_merge_size" in found else {})


def _make_part(name, family, geometry, options):
    kinds = _KINDS[name][family]
    kind = kinds.get("torchvision") or kinds["pil"]
    default = kind()
    own = {name: value for name, value in geometry.items() if type(getattr(default, name, None)) is int}
    size = dict(getattr(default, "size", None) or {})
    if "merge_size" in own and size.get("longest_edge", 0) > 10**5:
        own |= _FEW_PIXELS
    elif size.get("height") and "image_size" in geometry:
        own["size"] = _side(geometry["image_size"])
    return kind(**(own | {name: value for name, value in options.items() if hasattr(default, name)}))


def _make_tokenizer(kind):
    """With a letter for a token, and every special token that the processor's source names."""
    source = "".join(inspect.getsource(one) for one in kind.__mro__ if ".models." in one.__module__)
    names = re.findall(r"tokenizer(?:\.|, \")(\w+_token)(?:_id)?\b", source)
    named = {name: f"<{name}>" for name in names if not re.match("(bos|eos|pad|unk)_", name)}
    written = re.findall(r"\"(<[|\uff5c]?/?[\w▁]+[|\uff5c]?>|\[[A-Z_]+\])\"", source)
    words = dict.fromkeys(["<pad>", "<s>", "</s>", "<unk>", *_LETTERS, *named.values(), *written])
    words |= dict.fromkeys(f"<unused{index}>" for index in range(VOCABULARY - len(words)))
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: index for index, word in enumerate(words)}, [], unk_token="<unk>")
    )
    core.normalizer, core.decoder = tokenizers.normalizers.Lowercase(), tokenizers.decoders.Fuse()
    usual = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.TokenizersBackend(tokenizer_object=core, extra_special_tokens=named, **usual)
    tokenizer.add_tokens(written, special_tokens=True)
    return tokenizer


def _find_tokens(config, processor):
    """The config's numbers of special tokens. A placeholder is the commonest token that a picture becomes."""
    fields, found = config.to_dict(), {}
    for name in fields:
        stem = re.sub("_token_(id|index)$", "", name)
        spellings = [
            (one, stem + end) for one in (processor, processor.tokenizer) for end in ("_token_id", "_id")
        ]
        numbers = [number for one, own in spellings if type(number := getattr(one, own, None)) is int]
        if stem != name and numbers:
            found[name] = numbers[0]
    ids = processor(text=[str(processor.image_token)], images=[[Image.new("RGB", (112, 112))]])["input_ids"][
        0
    ]
    ((commonest, _),) = Counter(torch.as_tensor(ids).tolist()).most_common(1)
    return found | {name: commonest for name in ("image_token_id", "image_token_index") if name in fields}
