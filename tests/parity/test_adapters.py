"""Each of PEFT's options gives PEFT's logits, or is refused with the reason."""

import json
from dataclasses import replace
from itertools import repeat

import pytest
import torch
from safetensors.torch import load_file, save_file

from handrail.core.errors import HandrailError
from handrail.worker.runtimes.generate.adapters import read_adapter
from tests.support.adapters import KINDS, load_with_peft, train_adapter
from tests.support.checkpoints import (
    greedy_run,
    save_adapter,
    tiny_decoder,
    tiny_llama,
    tiny_llava,
    tiny_smolvlm,
)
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


def assert_one_batch_matches_peft(model, kinds, folder, make_parts):
    """On the kernels, a row is also the same to the last bit as it is alone."""
    folders = [train_adapter(model, folder / name, **options) for name, options in kinds.items()]
    grown = [0, *(options.get("grows", 0) for options in kinds.values())]
    oracles = [model, *map(load_with_peft, repeat(model), folders, grown[1:])]
    parts, expected = list(map(make_parts, grown)), []
    for ops in ("torch", "native"):
        engine = make_engine(model, make_ops(ops))
        adapters = [None, *(read_adapter(one, engine.network) for one in folders)]
        prompts = list(map(make_prompt, repeat(engine), parts, adapters))
        expected = expected or list(map(expected_result, oracles, parts, prompts))
        results = greedy_run(engine, prompts, NEW_TOKENS)
        assert_same_results(results, expected)
    for own, adapter, (_, logits) in zip(parts, adapters, results, strict=True):
        alone = replace(make_prompt(engine, own, adapter), salt=b"not cached")
        assert torch.equal(greedy_run(engine, [alone], NEW_TOKENS)[0][1], logits)


@pytest.mark.parametrize("tied", [False, True])
def test_all_that_peft_saves_shares_a_batch_with_the_base(tied, tmp_path):
    model = tiny_decoder("qwen3", tie_word_embeddings=tied, attention_bias=True)
    assert_one_batch_matches_peft(model, KINDS, tmp_path, lambda grows: [[5, 7, 98 + grows, *words(9)]])


@pytest.mark.parametrize(
    ("make", "tower", "connector"),
    [(tiny_llava, "vision_tower", "multi_modal_projector"), (tiny_smolvlm, "vision_model", "connector")],
)
def test_the_same_holds_for_a_vision_tower(make, tower, connector, tmp_path):
    kinds = {
        "saved": {"modules_to_save": [tower, connector], "target_modules": ["down_proj"], "grows": 2},
        "biases": {"bias": "all", "lora_bias": True},
        "DoRA": {"use_dora": True, "target_modules": ["fc1", "q_proj", "patch_embedding"]},
    }
    assert_one_batch_matches_peft(make(), kinds, tmp_path, lambda _: [words(3), Picture(1), Picture(1)])


def test_only_the_new_rows_of_a_resized_vocabulary_are_kept(tmp_path):
    model = tiny_llama()
    network = make_engine(model, make_ops("native")).network
    adapter = read_adapter(train_adapter(model, tmp_path, grows=2), network)
    assert (len(adapter.embeddings.rows), adapter.output.tokens.tolist()) == (2, [99, 100])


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
        ({"hidden_size": 60}, "made for another model"),
        ({"num_hidden_layers": 3}, "layers.2.* no plain linear layer"),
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
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"use_dora": True}, "use_dora"),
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
        (lambda tensors: tensors | {"model.norm.bias": torch.ones(48)}, "which this model lacks"),
        (lambda tensors: tensors | {"model.norm.weight": torch.ones(9)}, "made for another model"),
        (lambda tensors: tensors | {"lm_head.weight": torch.ones(99, 9)}, "made for another model"),
    ],
)
def test_damaged_weights_are_refused(change, complaint, tmp_path):
    save_adapter(tiny_llama(), tmp_path)
    rewrite_weights(tmp_path, change)
    assert_refused(tmp_path, complaint)


def test_pickled_weights_are_read(tmp_path):
    torch.manual_seed(0)
    model = tiny_llama()
    adapted = save_adapter(model, tmp_path / "safe")
    adapted.save_pretrained(tmp_path, safe_serialization=False, save_embedding_layers=False)
    assert_matches_peft(model, adapted, tmp_path, [words(20)])
