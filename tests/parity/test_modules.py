"""Models that run through transformers' own modules, and the proof that they may."""

from itertools import repeat

import pytest
import torch
from transformers.models.granite import modeling_granite

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import Weights
from handrail.engine.engine import Engine
from handrail.engine.models import build_module_network
from handrail.worker.runtimes.generate.adapters import read_adapter
from tests.support.adapters import KINDS, load_with_peft, train_adapter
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

MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.5,
    "logits_scaling": 2,
}
MODELS = {
    "gpt2": {},
    "gpt_neox": {},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": MULTIPLIERS,
}


def make_model(name):
    return tiny_decoder(name, attn_implementation="eager", bos_token_id=1, eos_token_id=2, **MODELS[name])


def build(model, ops):
    return build_module_network(model.config.to_dict(), model.state_dict(), ops)


@pytest.mark.parametrize("name", MODELS)
def test_batched_chunked_cached_and_preempted(name):
    torch.manual_seed(0)
    model, shared = make_model(name), words(34)
    conversations = [[shared, words(3)], [words(1)], [shared, words(9)]]
    for kind in ("torch", "native"):
        engine = Engine(build(model, make_ops(kind)), CRAMPED)
        prompts = [make_prompt(engine, parts) for parts in conversations]
        expected = map(expected_result, repeat(model), conversations, prompts)
        assert_same_results(greedy_run(engine, prompts, NEW_TOKENS), list(expected))


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("granite", [KINDS[kind] for kind in ("DoRA", "saved tables", "adapted tables", "trained tokens")]),
        ("gemma3_text", [KINDS["adapted tables"]]),
        ("gpt2", [{"target_modules": ["c_attn"], "use_dora": True, "modules_to_save": ["attn.c_proj"]}]),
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


def leak_from_the_token_before(monkeypatch):
    mlp = modeling_granite.GraniteMLP.forward
    monkeypatch.setattr(
        modeling_granite.GraniteMLP, "forward", lambda self, x: mlp(self, x) + 1e-9 * x.roll(1, 1)
    )


def count_positions_by_row(monkeypatch):
    rotary = modeling_granite.GraniteRotaryEmbedding.forward
    monkeypatch.setattr(
        modeling_granite.GraniteRotaryEmbedding,
        "forward",
        lambda self, x, position_ids: rotary(self, x, torch.arange(x.shape[1])[None]),
    )


def stretch_by_the_longest(monkeypatch):
    rotary = modeling_granite.GraniteRotaryEmbedding.forward
    monkeypatch.setattr(
        modeling_granite.GraniteRotaryEmbedding,
        "forward",
        lambda self, x, position_ids: rotary(self, x, position_ids / (1 + (position_ids.max() > 100))),
    )


@pytest.mark.parametrize("weights", [Weights.EXACT, Weights.INT8])
@pytest.mark.parametrize(
    ("plant", "reason"),
    [
        (leak_from_the_token_before, "mixes tokens outside attention"),
        (count_positions_by_row, "read in pieces"),
        (stretch_by_the_longest, "the others' positions"),
    ],
)
def test_the_proof_refuses_a_model_that_packing_would_change(monkeypatch, plant, reason, weights):
    model, ops = make_model("granite"), make_ops("native", weights)
    build(model, ops)
    plant(monkeypatch)
    with pytest.raises(HandrailError, match=reason) as refusal:
        build(model, ops)
    assert refusal.value.code is ErrorCode.UNSUPPORTED
