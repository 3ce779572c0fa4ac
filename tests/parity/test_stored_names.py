"""A checkpoint's tensors get the names and the arrangement that `from_pretrained` gives them."""

import copy
from functools import partial

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from handrail.core.errors import HandrailError
from handrail.engine.checkpoint_files import LazyTensors, StoredTensors
from handrail.engine.models.stored_names import current_name, module_tensors
from tests.support.checkpoints import TINY_TEXT, TINY_VISION, tiny_decoder, tiny_llava

TEXT = TINY_TEXT | {"vocab_size": 99}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}


def with_tower(model_type, vision):
    config = hf.AutoConfig.for_model(model_type, text_config=copy.deepcopy(TEXT), vision_config=vision)
    return hf.AutoModelForImageTextToText.from_config(config)


# Each with a name that only its files have. The eleventh expert sorts before the third as text.
MODELS = {
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=99)),
        "h.0.attn.c_attn.weight",
    ),
    "mixtral": (
        partial(tiny_decoder, "mixtral", num_local_experts=11),
        "model.layers.0.block_sparse_moe.experts.10.w3.weight",
    ),
    "qwen3_moe": (
        partial(tiny_decoder, "qwen3_moe", num_experts=11, moe_intermediate_size=8),
        "model.layers.0.mlp.experts.10.up_proj.weight",
    ),
    "gemma3": (partial(with_tower, "gemma3", TINY_VISION), "language_model.model.norm.weight"),
    "qwen2_5_vl": (partial(with_tower, "qwen2_5_vl", QWEN_TOWER), "visual.merger.ln_q.weight"),
}


def without_weights(model):
    return copy.deepcopy(model).to("meta")


@pytest.mark.parametrize("family", MODELS)
def test_files_and_live_models_give_what_transformers_loads(tmp_path, family):
    build, stored_name = MODELS[family]
    saved = build()
    (saved.base_model if family == "gpt2" else saved).save_pretrained(tmp_path)
    assert stored_name in StoredTensors(tmp_path)
    model = type(saved).from_pretrained(tmp_path)
    expected = model.state_dict()
    untied = {name: one for name, one in expected.items() if name not in model.all_tied_weights_keys}
    empty = without_weights(model)
    torch.testing.assert_close(dict(module_tensors(empty, StoredTensors(tmp_path))), untied, rtol=0, atol=0)
    live = module_tensors(empty, expected)
    assert live.keys() == expected.keys()
    assert all(live[name] is expected[name] for name in expected)


def test_only_the_sources_of_a_tensor_are_read_and_a_misfit_is_named(tmp_path):
    (model := tiny_decoder("mixtral", num_local_experts=2)).save_pretrained(tmp_path)
    stored, read = load_file(tmp_path / "model.safetensors"), []
    counted = LazyTensors({name: lambda name=name: read.append(name) or stored[name] for name in stored})
    tensors = module_tensors(without_weights(model), counted)
    assert not read
    tensors["model.layers.1.mlp.experts.down_proj"]
    assert read == [f"model.layers.1.block_sparse_moe.experts.{i}.w2.weight" for i in range(2)]
    stored[read[0].replace("w2", "w3")] = torch.ones(3, 3)
    with pytest.raises(HandrailError, match=r"do not make up 'model\.layers\.1\.mlp\.experts\.gate_up_proj'"):
        tensors["model.layers.1.mlp.experts.gate_up_proj"]


def test_an_adapters_layers_are_renamed_too():
    old, new = "language_model.model.layers.0.mlp.up_proj.", "model.language_model.layers.0.mlp.up_proj."
    model = without_weights(tiny_llava())
    rename = current_name(model)
    assert [rename(name) for name in (old, new, f"{old}weight", "other.")] == [
        new,
        new,
        f"{new}weight",
        "other.",
    ]
    tower = "encoder.layers.0.mlp.fc1."
    for prefix in ("vision_tower.vision_model.", "model.vision_tower.vision_model."):
        assert rename(prefix + tower) == f"model.vision_tower.{tower}"
