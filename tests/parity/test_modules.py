"""Models that run through transformers' own modules, and the proof that they may."""

from dataclasses import replace
from itertools import repeat
from types import MethodType

import pytest
import torch
from torch.nn import functional
from transformers.models.mixtral import modeling_mixtral

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import Weights
from handrail.engine.engine import Engine
from handrail.engine.models import build_module_network
from handrail.engine.speculation import Drafting
from handrail.worker.runtimes.generate.adapters import read_adapter
from tests.support.adapters import KINDS, load_with_peft, train_adapter
from tests.support.architectures import tiny_model
from tests.support.checkpoints import greedy_run, tiny_decoder
from tests.support.engines import (
    NEW_TOKENS,
    assert_same_results,
    expected_result,
    make_ops,
    make_prompt,
    words,
)
from tests.sweep.text import check_text

WIDE_HEADS = {"head_dim": 256, "per_layer_config": {1: {"head_dim": 512}, 3: {"head_dim": 512}}}
# One of each kind, beside those with experts and with recurrent layers. `make sweep` has all.
MODELS = {
    "gpt2": {},  # learned positions and transposed matrices
    "gemma2": {},  # windows and soft caps
    "gemma4_text": WIDE_HEADS,  # and shared keys, and embeddings for each layer
    "phi3": {},  # LongRoPE
    "deepseek_v3": {},  # latent attention, with keys that are larger than values
    "llama4_text": {},  # chunks, a scale that follows the cache's length, and its own code for experts
}
MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.5,
    "logits_scaling": 2,
}


def make_model(name):
    options = MULTIPLIERS if name == "granite" else {}
    return tiny_decoder(name, attn_implementation="eager", bos_token_id=1, eos_token_id=2, **options)


def build(model, ops):
    return build_module_network(model.config.to_dict(), model.state_dict(), ops)


@pytest.mark.parametrize(("name", "kind"), [*zip(MODELS, repeat("native")), ("gemma2", "torch")])
def test_alone_cached_batched_chunked_and_preempted(name, kind):
    model = tiny_model(name, **MODELS[name])
    check_text(model, build(model, make_ops(kind)))


@pytest.mark.parametrize(
    ("name", "lost"), [("gemma2", "window"), ("gemma2", "soft_cap"), ("gpt_oss", "sinks")]
)
def test_the_sweep_notices_what_attention_leaves_out(name, lost):
    model = tiny_model(name)
    network = build(model, make_ops("native"))
    calls = network.decoder._calls
    calls[:] = [replace(call, layer=replace(call.layer, **{lost: None})) for call in calls]
    with pytest.raises(AssertionError, match="alone, 70 tokens: off by"):
        check_text(model, network)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("granite", [KINDS[kind] for kind in ("DoRA", "saved tables", "adapted tables", "trained tokens")]),
        ("gemma3_text", [KINDS["adapted tables"]]),
        ("gpt2", [{"target_modules": ["c_attn"], "use_dora": True, "modules_to_save": ["attn.c_proj"]}]),
        ("phi", [{"target_modules": ["q_proj", "lm_head"], "bias": "lora_only"}]),
    ],
)
def test_adapters_share_a_batch_with_the_base(name, kinds, tmp_path):
    model = make_model(name)
    engine = Engine(build(model, make_ops("native")))
    prompts, expected = [], []
    for index, options in enumerate([{}, *kinds]):
        oracle, adapter, grows = model, None, options.get("grows", 0)
        if options:
            folder = train_adapter(model, tmp_path / str(index), **options)
            oracle, adapter = load_with_peft(model, folder, grows), read_adapter(folder, engine.network)
        parts = [[5, 7, 98 + grows, *words(9)]]
        prompts.append(make_prompt(engine, parts, adapter))
        expected.append(expected_result(oracle, parts, prompts[-1]))
    assert_same_results(greedy_run(engine, prompts, NEW_TOKENS), expected)


@pytest.mark.parametrize(("name", "cause"), [("gemma4_text", "several tables"), ("gptj", "layer's bias")])
def test_new_tokens_are_left_to_peft_where_more_than_two_matrices_would_grow(name, cause, tmp_path):
    model = tiny_model(name)
    train_adapter(model, tmp_path, grows=3, target_modules=["q_proj"])
    with pytest.raises(HandrailError, match=cause) as caught:
        read_adapter(tmp_path, build(model, make_ops("torch")))
    assert caught.value.code is ErrorCode.UNSUPPORTED


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"modules_to_save": ["lm_head"]}, "cannot change 'lm_head.logit_scale'"),
        ({"target_modules": ["lm_head"]}, "'lm_head', which is no plain linear layer"),
    ],
)
def test_a_linear_layer_with_more_weights_than_ours_is_left_to_peft(options, cause, tmp_path):
    model = tiny_model("dory")
    train_adapter(model, tmp_path, **options)
    with pytest.raises(HandrailError, match=cause) as caught:
        read_adapter(tmp_path, build(model, make_ops("torch")))
    assert caught.value.code is ErrorCode.UNSUPPORTED


def test_a_reply_outgrows_longropes_short_context_among_guesses():
    model, parts = tiny_model("phi3"), [words(33)]
    network = build(model, make_ops("native"))
    engine = Engine(network, drafting=Drafting(model=network))
    prompt = make_prompt(engine, parts)
    assert_same_results(greedy_run(engine, [prompt], NEW_TOKENS), [expected_result(model, parts, prompt)])
    assert engine.drafts.accepted


def test_a_draft_model_may_have_fewer_positions_than_the_served_one():
    model, parts = tiny_model("gpt2"), [words(14)]
    network, draft = (build(one, make_ops("native")) for one in (model, tiny_model("gpt2", n_positions=20)))
    engine = Engine(network, drafting=Drafting(model=draft))
    prompt = make_prompt(engine, parts)
    assert_same_results(greedy_run(engine, [prompt], NEW_TOKENS), [expected_result(model, parts, prompt)])


def test_a_config_that_asks_for_more_outputs_than_logits_is_still_lowered():
    model = tiny_model("mixtral")
    config = model.config.to_dict() | {"output_router_logits": True, "return_dict": False}
    assert "(lowered)" in build_module_network(config, model.state_dict(), make_ops("native")).description


def test_rounding_does_not_fail_the_proof_of_a_deep_model_with_sharp_attention():
    shape = {"num_hidden_layers": 32, "hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    build(tiny_model("granite", attention_multiplier=1.0, **shape), make_ops("torch"))


def leak_from_the_token_before(hidden, forward):
    return forward(hidden) + 1e-9 * hidden.roll(1, 1)


def leak_from_far_before(hidden, forward):
    return forward(hidden) + 1e-9 * functional.pad(hidden, (0, 0, 128, 0))[:, :-128]


def leak_without_nans(hidden, forward):
    return forward(hidden) + 0.1 * hidden.roll(1, 1).nan_to_num()


def leak_from_the_step_before(hidden, forward):
    before, forward.__self__.kept = getattr(forward.__self__, "kept", 0), hidden.mean()
    return forward(hidden) + 1e-9 * before


def route_by_the_token_before(hidden, forward):
    scores, shares, _ = forward(hidden)
    return scores, shares, forward(hidden.roll(1, 0))[2]


def count_positions_by_row(hidden, forward, position_ids):
    return forward(hidden, torch.arange(hidden.shape[1])[None])


def stretch_by_the_longest(hidden, forward, position_ids):
    return forward(hidden, position_ids / (1 + (position_ids.max() > 100)))


@pytest.mark.parametrize(
    ("layer", "plant", "reason"),
    [
        ("SparseMoeBlock", leak_from_the_token_before, "mixes tokens outside attention"),
        ("SparseMoeBlock", leak_from_far_before, "mixes tokens outside attention"),
        ("SparseMoeBlock", leak_from_the_step_before, "depends on the others' tokens"),
        ("SparseMoeBlock", leak_without_nans, "depends on the others' tokens"),
        ("TopKRouter", route_by_the_token_before, "experts depend on the others' tokens"),
        ("RotaryEmbedding", count_positions_by_row, "read in pieces"),
        ("RotaryEmbedding", stretch_by_the_longest, "the others' positions"),
    ],
)
def test_the_proof_refuses_a_model_that_packing_would_change(monkeypatch, layer, plant, reason):
    model, kind = tiny_model("mixtral"), getattr(modeling_mixtral, f"Mixtral{layer}")
    own = kind.forward
    monkeypatch.setattr(
        kind, "forward", lambda self, hidden, **rest: plant(hidden, MethodType(own, self), **rest)
    )
    with pytest.raises(HandrailError, match=reason) as refusal:
        build(model, make_ops("native", Weights.INT8))
    assert refusal.value.code is ErrorCode.UNSUPPORTED
