"""The engine against transformers, on small models with random weights."""

import pytest
import torch

from handrail.core.errors import HandrailError
from handrail.core.specs import Weights
from handrail.engine.blocks import BlockPool
from handrail.engine.engine import Engine, Prompt
from handrail.engine.models import build_network
from handrail.engine.ops import choose_ops
from handrail.engine.ops.reference import TorchOps
from handrail.engine.sampling import Sampler
from handrail.engine.scheduler import Capacity
from tests.support.checkpoints import greedy_reference, greedy_run, tiny_llama, tiny_smolvlm

NEW_TOKENS = 24
TILE = [98] * 4
CRAMPED = Capacity(block_count=4, step_tokens=7)


@pytest.fixture(params=["native", "torch"])
def ops(request):
    torch.manual_seed(0)
    return choose_ops(Weights.EXACT) if request.param == "native" else TorchOps(Weights.EXACT)


def make_engine(model, ops, capacity=None):
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return Engine(build_network(model.config.to_dict(), weights, ops), ops, capacity)


def words(count):
    return torch.randint(3, 98, (count,)).tolist()


def text_prompts():
    return [Prompt(words(count)) for count in (30, 1, 20, 70, 32)]


def picture_prompts():
    layouts = [
        (words(19) + TILE + words(2), 1),
        (TILE * 2 + words(9) + TILE, 3),
        (words(30), 0),
        (TILE * 7, 7),
    ]
    return [Prompt(tokens, tuple(torch.randn(tiles, 3, 32, 32))) for tokens, tiles in layouts]


def assert_matches_transformers(model, prompts, results):
    for prompt, (tokens, logits) in zip(prompts, results, strict=True):
        inputs = {"input_ids": torch.tensor([prompt.tokens])}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if prompt.tiles:
            inputs["pixel_values"] = torch.stack(prompt.tiles)[None]
        expected_tokens, expected_logits = greedy_reference(model, inputs, NEW_TOKENS)
        assert tokens == expected_tokens
        torch.testing.assert_close(logits, expected_logits, atol=2e-4, rtol=0)


MODELS = {
    "llama": (tiny_llama, text_prompts),
    "tied, with biases": (
        lambda: tiny_llama(tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
        text_prompts,
    ),
    "smolvlm": (tiny_smolvlm, picture_prompts),
}


@pytest.mark.parametrize("name", MODELS)
def test_alone_and_batched(name, ops):
    model, prompts = (make() for make in MODELS[name])
    engine = make_engine(model, ops)
    assert_matches_transformers(model, prompts, [greedy_run(engine, [one], NEW_TOKENS)[0] for one in prompts])
    assert_matches_transformers(model, prompts, greedy_run(engine, prompts, NEW_TOKENS))


@pytest.mark.parametrize("name", MODELS)
def test_in_small_pieces_and_after_preemption(name, ops, monkeypatch):
    releases, release = [], BlockPool.release
    monkeypatch.setattr(BlockPool, "release", lambda *arguments: releases.append(release(*arguments)))
    model, prompts = (make() for make in MODELS[name])
    results = greedy_run(make_engine(model, ops, CRAMPED), prompts, NEW_TOKENS)
    assert len(releases) > len(prompts), "nothing was preempted"
    assert_matches_transformers(model, prompts, results)


@pytest.mark.parametrize("weights", [Weights.EXACT, Weights.INT8])
def test_native_logits_do_not_depend_on_the_batch_by_a_single_bit(weights):
    torch.manual_seed(0)
    model, prompts, ops = tiny_smolvlm(), picture_prompts(), choose_ops(weights)
    crowded = greedy_run(make_engine(model, ops, CRAMPED), prompts, NEW_TOKENS)
    for prompt, (_, logits) in zip(prompts, crowded, strict=True):
        assert torch.equal(logits, greedy_run(make_engine(model, ops), [prompt], NEW_TOKENS)[0][1])


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        (Prompt([]), "empty"),
        (Prompt([5] * 512), "512 tokens"),
        (Prompt([5, 99]), "vocabulary"),
        (Prompt(TILE), "placeholders"),
        (Prompt([98, 98, 5, 98, 98], (torch.zeros(3, 32, 32),)), "placeholders"),
        (Prompt(TILE, (torch.zeros(3, 32, 16),)), "32 pixels"),
    ],
)
def test_a_prompt_that_would_fail_a_step_is_refused(prompt, complaint):
    with pytest.raises(HandrailError, match=complaint):
        make_engine(tiny_smolvlm(), TorchOps(Weights.EXACT)).add(prompt, Sampler())


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1.0}}, "rope_type"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"model_type": "gpt2"}, "not 'gpt2'"),
        ({"num_hidden_layers": 3}, "no weight 'model.layers.2"),
        ({"intermediate_size": 81}, r"gate_proj.weight' has the shape \[80, 48\]"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(change, complaint):
    model = tiny_llama()
    with pytest.raises(HandrailError, match=complaint):
        build_network(model.config.to_dict() | change, model.state_dict(), TorchOps(Weights.EXACT))
