"""Models with recurrent layers, against transformers and PEFT."""

from itertools import pairwise

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from handrail.core.errors import HandrailError
from handrail.core.specs import Weights
from handrail.engine.engine import Engine, Prompt, SequenceError, capacity_within
from handrail.engine.models import build_module_network
from handrail.engine.models.decoder import score_alone
from handrail.engine.models.modules.step import step_of
from handrail.engine.sampling import Sampler
from handrail.engine.scheduler import SchedulerCapacity
from handrail.engine.speculation import Drafting
from handrail.worker.runtimes.generate.adapters import read_adapter
from tests.support.adapters import load_with_peft, train_adapter
from tests.support.checkpoints import greedy_run, tiny_decoder
from tests.support.engines import CRAMPED, make_ops, mean_divergence, words
from tests.support.recurrent import MODELS, check, make_model


def build(model, kind="native", weights=Weights.EXACT):
    return build_module_network(model.config.to_dict(), model.state_dict(), make_ops(kind, weights))


def record_spans(engine, monkeypatch):
    spans, compute = [], engine._runner.compute
    monkeypatch.setattr(
        engine._runner, "compute", lambda step, drawn: spans.extend(step.items()) or compute(step, drawn)
    )
    return spans


def test_a_prompt_on_which_the_models_code_raises_fails_alone():
    def refuse(module, arguments):  # by now the step has changed the others' states
        if (7, 7) in pairwise(step_of(module).batch.tokens):
            raise IndexError

    network, prompts = (
        build(make_model("qwen3_5_text"), "torch"),
        [Prompt([3, 4]), Prompt(list(range(9, 30)))],
    )
    expected = greedy_run(engine := Engine(network), prompts, 4)
    network.decoder._model.model.norm.register_forward_pre_hook(refuse)
    stream = engine.add(prompts[0], Sampler())
    engine.step()
    longer, faulty = engine.add(prompts[1], Sampler()), engine.add(Prompt([7, 7]), Sampler())
    with pytest.raises(SequenceError) as caught:
        engine.step()
    assert (caught.value.sequence, type(caught.value.__cause__)) == (faulty, IndexError)
    engine.remove(faulty)
    for _ in range(4):
        engine.step()
    assert [stream.tokens[2:6], longer.tokens[21:]] == [tokens for tokens, _ in expected]


@pytest.mark.parametrize("name", MODELS)
def test_alone_batched_chunked_cached_and_preempted(name, monkeypatch):
    torch.manual_seed(0)
    model = make_model(name)
    for kind in ("torch", "native"):
        network = build(model, kind)
        engine, first = Engine(network, SchedulerCapacity(16)), words(93)
        spans = record_spans(engine, monkeypatch)
        [reply] = check(engine, [model], [Prompt(first)])
        spans.clear()
        turns = [first + reply + words(3), first + words(2), words(1), words(2)]
        check(engine, [model] * 4, list(map(Prompt, turns)))
        starts = {span.end: span.start for _, span in spans[:4]}
        assert [starts[len(turn)] for turn in turns] == [96, 64, 0, 0]

        # Blocks run out. The third gives way before it has saved a state, and the second after.
        engine = Engine(network, SchedulerCapacity(4, step_tokens=21))
        spans = record_spans(engine, monkeypatch)
        check(engine, [model] * 3, [Prompt(words(count)) for count in (61, 30, 20)])
        _, second, third = dict(spans)
        assert second.skipped == 32
        assert [span.start for sequence, span in spans if sequence is third].count(0) == 2


@pytest.mark.parametrize("name", MODELS)
def test_an_adapter_shares_a_batch_with_the_base_but_no_state(name, tmp_path):
    model, tokens = make_model(name), words(40)
    engine = Engine(build(model))
    folder = train_adapter(model, tmp_path, target_modules=r".*\.in_proj(_qkv|_a)?")
    adapted, oracle = (
        Prompt(tokens, adapter=read_adapter(folder, engine.network)),
        load_with_peft(model, folder),
    )
    check(engine, [model], [Prompt(tokens)])
    check(engine, [oracle, model], [adapted, Prompt(tokens)])


@pytest.mark.parametrize("name", MODELS)
def test_every_format_passes_the_proof_and_stays_near_the_exact_logits(name):
    torch.manual_seed(0)
    model, tokens = make_model(name), words(40)
    exact = model(torch.tensor([tokens])).logits[0].detach()
    unrelated = mean_divergence(exact, exact.roll(1, 0))
    shares = {Weights.AUTO: 1e-5, Weights.INT8: 0.02, Weights.INT4: 0.4, Weights.NF4: 0.4}
    for weights, share in shares.items():
        logits = score_alone(build(model, weights=weights).decoder, tokens)
        assert mean_divergence(exact, logits) < share * unrelated, weights


@pytest.mark.parametrize("name", MODELS)
def test_a_reply_is_the_same_to_the_last_bit_from_a_saved_state_and_after_a_preemption(name):
    network, texts = build(make_model(name), weights=Weights.INT8), [words(count) for count in (61, 30, 20)]
    assert network.description.endswith("(lowered)")
    roomy, prompts = Engine(network, SchedulerCapacity(16)), list(map(Prompt, texts))
    alone = [greedy_run(roomy, [prompt], 6)[0][1] for prompt in prompts]
    for engine in (roomy, Engine(network, SchedulerCapacity(4, step_tokens=21))):
        for (_, logits), expected in zip(greedy_run(engine, prompts, 6), alone, strict=True):
            assert torch.equal(logits, expected)


def test_an_adapter_of_a_weight_that_a_recurrence_reads_is_refused(tmp_path):
    model = make_model("mamba")
    folder = train_adapter(model, tmp_path, target_modules=["dt_proj"])
    with pytest.raises(HandrailError, match="dt_proj"):
        read_adapter(folder, build(model))


def test_the_cache_memory_holds_the_states_and_limits_the_running_sequences():
    network = build(make_model("qwen3_5_text"))
    decoder = network.decoder
    assert decoder.state_bytes == 4 * (4 * 10 * 6 + 3 * (2 * 2 * 10 + 4 * 6))
    for cache_bytes, running in [(21_000, 1), (100_000, 11), (10**7, 64)]:
        capacity = capacity_within(cache_bytes, network)
        used = capacity.state_count * decoder.state_bytes + capacity.sequence_tokens * decoder.token_bytes
        assert (capacity.running_sequences, used <= cache_bytes, capacity.block_count > 0) == (
            running,
            True,
            True,
        )
    with pytest.raises(HandrailError, match="too small"):
        capacity_within(5 * decoder.state_bytes, network)


def test_the_proof_refuses_a_mixer_beside_the_known_ones(monkeypatch):
    model, norm = make_model("qwen3_5_text"), modeling_qwen3_5.Qwen3_5RMSNormGated
    plain = norm.forward
    monkeypatch.setattr(norm, "forward", lambda self, x, gate: plain(self, x, gate) + 1e-9 * x.roll(4, 0))
    with pytest.raises(HandrailError, match="mixes tokens outside attention"):
        build(model)


def test_a_draft_model_is_refused_on_either_side():
    recurrent, plain = build(make_model("lfm2")), build(tiny_decoder("llama"))
    for served, draft, role in [(recurrent, plain, "served"), (plain, recurrent, "draft")]:
        with pytest.raises(HandrailError, match=f"The {role} model has recurrent layers"):
            Engine(served, CRAMPED, Drafting(model=draft))
