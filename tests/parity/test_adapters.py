"""Each of PEFT's options gives PEFT's logits, or is refused with the reason."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from handrail.core.errors import HandrailError
from handrail.runtimes.generate.adapters import read_adapter
from tests.support.checkpoints import greedy_run, save_adapter, tiny_llama, tiny_llava
from tests.support.engines import (
    NEW_TOKENS,
    Picture,
    assert_same_results,
    expected_result,
    make_engine,
    make_ops,
    make_prompt,
    words,
)


def assert_matches_peft(model, adapted, folder, parts):
    engine = make_engine(model, make_ops("native"))
    prompt = make_prompt(engine, parts, read_adapter(folder, engine.network))
    expected = expected_result(adapted, parts, prompt)
    assert not torch.allclose(expected[1], expected_result(model, parts, prompt)[1], atol=0.1)
    assert_same_results(greedy_run(engine, [prompt], NEW_TOKENS), [expected])


def rewrite_weights(folder, change):
    file = folder / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


@pytest.mark.parametrize(
    "options",
    [
        {"lora_alpha": 1.5},
        {"r": 1},
        {"r": 33, "use_rslora": True},
        {"rank_pattern": {"layers.0.self_attn.q_proj": 7, "q_proj": 9, "v_proj": 2}},
        {"alpha_pattern": {r"^model\.layers\.1\..*": 11, "q_proj": 1}, "use_rslora": True},
        {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
        {"target_modules": ["lm_head"], "lora_dropout": 0.5, "init_lora_weights": "gaussian"},
    ],
    ids=str,
)
def test_options(options, tmp_path):
    torch.manual_seed(0)
    model = tiny_llama()
    assert_matches_peft(model, save_adapter(model, tmp_path, **options), tmp_path, [words(20)])


def test_a_llava_adapter_with_the_names_of_transformers_4(tmp_path):
    torch.manual_seed(0)
    model = tiny_llava()
    adapted = save_adapter(model, tmp_path)

    def old(name):
        name = name.replace("model.language_model.", "language_model.model.")
        return name.replace("model.vision_tower.", "vision_tower.vision_model.")

    rewrite_weights(tmp_path, lambda tensors: {old(name): tensor for name, tensor in tensors.items()})
    assert any("vision_model" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert_matches_peft(model, adapted, tmp_path, [words(3), Picture(1)])


def assert_refused(folder, complaint):
    with pytest.raises(HandrailError, match=complaint):
        read_adapter(folder, make_engine(tiny_llama(), make_ops("torch")).network)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
    ],
)
def test_an_option_that_the_engine_lacks_is_refused(options, complaint, tmp_path):
    save_adapter(tiny_llama(), tmp_path, **options)
    assert_refused(tmp_path, complaint)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"hidden_size": 60}, "made for another model"),
        ({"num_hidden_layers": 3}, "layers.2.* no linear layer"),
    ],
)
def test_an_adapter_for_another_base_is_refused(options, complaint, tmp_path):
    save_adapter(tiny_llama(**options), tmp_path)
    assert_refused(tmp_path, complaint)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"r": 5}, "another rank"),
        ({"r": "4"}, "its rank is '4'"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"lora_alpha": float("inf")}, "lora_alpha"),
        ({"rank_pattern": {"(": 1}}, "pattern"),
        ({"alpha_pattern": ["q_proj"]}, "pattern"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"an_option_of_next_year": 2}, "next_year"),
    ],
)
def test_a_wrong_config_is_refused(change, complaint, tmp_path):
    save_adapter(tiny_llama(), tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert_refused(tmp_path, complaint)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda tensors: dict(list(tensors.items())[1:]), "only one of the two"),
        (lambda tensors: {name: tensor / 0 for name, tensor in tensors.items()}, "not finite"),
        (lambda tensors: {}, "changes no layer"),
    ],
)
def test_damaged_weights_are_refused(change, complaint, tmp_path):
    save_adapter(tiny_llama(), tmp_path)
    rewrite_weights(tmp_path, change)
    assert_refused(tmp_path, complaint)


def test_pickled_weights_are_refused(tmp_path):
    save_adapter(tiny_llama(), tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    assert_refused(tmp_path, "no adapter_model.safetensors")


def test_an_output_layer_that_was_saved_changed_is_refused(tmp_path):
    save_adapter(tiny_llama(), tmp_path, target_modules=["lm_head"])
    rewrite_weights(tmp_path, lambda tensors: {name: 2 * tensor for name, tensor in tensors.items()})
    assert_refused(tmp_path, "lm_head.base_layer")
