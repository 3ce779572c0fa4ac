"""Lowered steps. test_modules.py and its neighbours compare them with transformers."""

import pytest
import torch
from transformers.models.granite import modeling_granite

from handrail.core.specs import Weights
from handrail.engine.engine import Engine, Prompt
from handrail.engine.models import build_module_network
from handrail.engine.models.decoder import score_alone
from tests.support.architectures import tiny_model
from tests.support.checkpoints import greedy_run
from tests.support.engines import CRAMPED, make_ops, words


def build(model, weights=Weights.EXACT):
    return build_module_network(model.config.to_dict(), model.state_dict(), make_ops("native", weights))


@pytest.mark.parametrize("name", ["gpt2", "gemma4_text", "granitemoe", "qwen3_5_text"])
def test_a_reply_is_the_same_to_the_last_bit_in_any_batch(name):
    network = build(tiny_model(name), Weights.INT8)
    assert network.description == "transformers' modules (lowered)"
    assert network.decoder.is_batch_invariant
    texts = [words(37), words(1), words(20)]
    together = greedy_run(Engine(network, CRAMPED), [*map(Prompt, texts)], 4)
    for text, (_, logits) in zip(texts, together, strict=True):
        [(_, alone)] = greedy_run(Engine(network), [Prompt(text)], 4)
        assert torch.equal(logits, alone)


@pytest.mark.parametrize("name", ["phi3", "gemma4"])
def test_longrope_and_a_tower_are_lowered_but_leave_some_rounding_to_torch(name):
    decoder = build(tiny_model(name)).decoder
    assert decoder.lowered
    assert not decoder.is_batch_invariant


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x.cumsum(-1), "uses torch's cumsum"),
        (lambda x: x * (1 + (x.shape[1] == 2)), "computes something else than its trace"),
    ],
)
def test_a_model_that_is_not_lowered_stays_on_its_modules(change, reason, monkeypatch):
    mlp = modeling_granite.GraniteMLP.forward
    monkeypatch.setattr(modeling_granite.GraniteMLP, "forward", lambda self, x: change(mlp(self, x)))
    model, tokens = tiny_model("granite"), words(9)
    network = build(model)
    assert network.description.endswith(f"(not lowered: the model {reason})")
    assert not network.decoder.is_batch_invariant
    expected = model(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(score_alone(network.decoder, tokens), expected, rtol=0, atol=1e-4)
