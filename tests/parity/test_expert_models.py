"""Mixtures of experts on the engine, against transformers' own loop over the experts."""

from itertools import repeat

import pytest
import torch

from handrail.core.errors import HandrailError
from handrail.core.specs import Weights
from handrail.engine.checkpoint_files import StoredTensors
from handrail.engine.engine import Engine
from handrail.engine.models import build_module_network
from handrail.engine.models.checkpoint import LayerInventory, WeightScope
from handrail.engine.models.modules.experts import exchange_experts
from handrail.engine.ops.interface import Role
from handrail.engine.ops.native_experts import FusedExperts
from handrail.engine.speculation.draft_model import step_bytes
from handrail.worker.runtimes.generate.adapters import read_adapter
from tests.support.adapters import load_with_peft, train_adapter
from tests.support.architectures import tiny_model
from tests.support.checkpoints import greedy_run, tiny_decoder
from tests.support.engines import (
    CRAMPED,
    NEW_TOKENS,
    assert_same_results,
    expected_result,
    make_ops,
    make_prompt,
    words,
)
from tests.support.experts import random_routing
from tests.sweep.text import check_rounded, check_text

MODELS = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 20},
    "mixtral": {"num_local_experts": 5},
    "granitemoe": {"num_local_experts": 5},
    "gpt_oss": {"num_local_experts": 5, "sliding_window": 9},  # transposed, with biases and its own gate
    "hunyuan_v1_moe": {"num_experts": 5, "moe_topk": 2},  # its router is a linear layer
}


def make_model(name):
    torch.manual_seed(0)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = tiny_decoder(name, num_experts_per_tok=2, bos_token_id=1, eos_token_id=2, **eager, **MODELS[name])
    for parameter in model.parameters():
        if parameter.dim() == 3:
            parameter.data *= 6  # they were scaled as if an expert's weights all led to one output
    return model


def build(model, ops, tensors=None):
    return build_module_network(model.config.to_dict(), tensors or model.state_dict(), ops)


@pytest.mark.parametrize("name", MODELS)
def test_batched_chunked_cached_and_preempted(name, tmp_path):
    model, shared = make_model(name), words(34)
    model.save_pretrained(tmp_path)  # with the makers' names, and for most a matrix for each expert
    conversations = [[shared, words(3)], [words(1)], [shared, words(9)]]
    for kind, tensors in (("torch", None), ("native", StoredTensors(tmp_path))):
        engine = Engine(build(model, make_ops(kind), tensors), CRAMPED)
        prompts = [make_prompt(engine, parts) for parts in conversations]
        expected = map(expected_result, repeat(model), conversations, prompts)
        assert_same_results(greedy_run(engine, prompts, NEW_TOKENS), list(expected))


@pytest.mark.parametrize("name", ["nemotron_h", "ergo", "gemma4_text"])
def test_experts_with_no_gate_with_a_norm_or_with_another_activation(name):
    options = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 20}
    model = tiny_model(name, **(options if name == "gemma4_text" else {}))
    experts = next(one for one in model.modules() if hasattr(one, "has_gate"))
    experts.config._experts_implementation = "eager"
    step = (torch.randn(9, 64), *random_routing(9, 8, 2))
    expected = experts(*step)
    exchange_experts(model, WeightScope(model.state_dict(), make_ops("native"), LayerInventory()))
    assert not list(experts.parameters(recurse=False))
    torch.testing.assert_close(experts.handrail_experts(*step), expected)


def test_experts_are_packed_and_routers_are_not_rounded():
    model = make_model("hunyuan_v1_moe")
    block = build(model, make_ops("native", Weights.INT4)).decoder._model.model.layers[0].mlp
    assert isinstance(block.experts.handrail_experts, FusedExperts)
    assert not list(block.experts.parameters())
    router = block.gate.wg.projection.linear(torch.eye(48)).T
    assert torch.equal(router, model.model.layers[0].mlp.gate.wg.weight)


@pytest.mark.parametrize("name", ["dbrx", "jetmoe"])
def test_experts_that_a_model_slices_itself_are_packed_too(name):
    model = tiny_model(name)
    exact, rounded = (build(model, make_ops("native", one)) for one in (Weights.EXACT, Weights.INT8))
    check_text(model, exact)
    check_rounded(exact, rounded)
    roles = {one.role for layer, one in rounded.inventory.projections.items() if "router" in layer}
    assert roles == {Role.ROUTER}


@pytest.mark.parametrize("name", ["mixtral", "llama4_text"])
def test_a_steps_cost_counts_the_experts_that_a_token_chooses(name):
    models = (tiny_model(name, num_experts_per_tok=count) for count in (1, 3))
    one, three = (step_bytes(build(model, make_ops("torch", Weights.INT8))) for model in models)
    layers, matrices, inputs, outputs = 4, 3, 64, 32
    assert three - one == 2 * layers * matrices * inputs * outputs


def test_an_adapter_may_change_attention_but_not_the_experts(tmp_path):
    model = make_model("qwen3_moe")
    engine, parts = Engine(build(model, make_ops("native"))), [words(9)]
    folder = train_adapter(model, tmp_path / "attention", target_modules=["q_proj"])
    prompt = make_prompt(engine, parts, read_adapter(folder, engine.network))
    expected = expected_result(load_with_peft(model, folder), parts, prompt)
    assert_same_results(greedy_run(engine, [prompt], NEW_TOKENS), [expected])
    folder = train_adapter(
        model, tmp_path / "experts", target_modules=[], target_parameters=["experts.down_proj"]
    )
    with pytest.raises(HandrailError, match="target_parameters"):
        read_adapter(folder, engine.network)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [(lambda stack: stack[:, :-1], r"has the shape \[47, 20\]"), (torch.Tensor.int, "not a floating type")],
)
def test_experts_that_do_not_fit_the_config_are_refused(damage, reason):
    model, name = make_model("qwen3_moe"), "model.layers.1.mlp.experts.down_proj"
    tensors = model.state_dict()
    with pytest.raises(HandrailError, match=reason):
        build(model, make_ops("native"), tensors | {name: damage(tensors[name])})
