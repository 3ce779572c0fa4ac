"""Under --accelerate, generate() returns and raises what transformers does, whatever its arguments."""

import signal
import subprocess
import sys
import threading

import pytest
import torch
import transformers

from handrail.core.specs import Weights
from handrail.engine.engine import Engine
from handrail.engine.models.decoder import Decoder
from tests.support.acceleration import NEW_TOKENS, PROMPT, Bench, Recorder, left_padded, spy
from tests.support.checkpoints import tiny_decoder, tiny_llama

BATCH = left_padded([5, 6, 7], list(range(10, 80)), [9])


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch)


@pytest.fixture(scope="module")
def model():
    return tiny_llama(eos_token_id=None, pad_token_id=0)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", {}), ("mistral", {"sliding_window": 9}), ("qwen2", {}), ("qwen3", {})],
)
def test_a_padded_batch_of_each_architecture(bench, model_type, options):
    bench.generate(tiny_decoder(model_type, **options), **BATCH)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "num_return_sequences": 3},
        {"do_sample": True, "top_k": 0, "top_p": 0.9, "min_p": 0.05, "typical_p": 0.9},
        {"do_sample": True, "eos_token_id": list(range(30, 45))},
        {"eos_token_id": list(range(20, 60)), "min_new_tokens": 3, "pad_token_id": 1},
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "suppress_tokens": [3, 4]},
        {"max_new_tokens": None, "max_length": 75, "forced_eos_token_id": 4},
        {"use_cache": False, "logits_processor": transformers.LogitsProcessorList(), "position_ids": None},
        {"attention_mask": None, "eos_token_id": 98},
    ],
    ids=str,
)
def test_options_have_their_effect(bench, model, options):
    bench.generate(model, **{**BATCH, **options})


def test_every_way_of_passing_a_prompt_and_a_config(bench, model):
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=True)
    bench.agree(lambda: model.generate(PROMPT, config))
    bench.agree(lambda: model.generate(inputs=PROMPT.int(), generation_config=config))
    bench.agree(lambda: model.generate(generation_config=config))
    with torch.inference_mode():
        bench.agree(lambda: model.generate(PROMPT, config))


@pytest.mark.parametrize("eos_token_id", [None, 98])
def test_callbacks_see_the_same_on_the_calling_thread(bench, model, eos_token_id):
    def call():
        streamer, threads = Recorder(), threading.enumerate()

        def stop_rows_in_turn(tokens, scores):
            facts = (scores, threading.get_ident(), torch.is_grad_enabled(), tokens.is_inference())
            streamer.seen.append((tokens.tolist(), *facts, threading.enumerate() == threads))
            return torch.tensor([72, 76, 74]) <= tokens.shape[1]

        options = {"stopping_criteria": [stop_rows_in_turn], "eos_token_id": eos_token_id, **NEW_TOKENS}
        return model.generate(**BATCH, **options, streamer=streamer).tolist(), streamer.seen

    tokens, _ = bench.agree(call)
    assert len(tokens[0]) == 76


def test_an_error_in_a_callback_ends_only_its_call(bench, model, monkeypatch):
    def fail(tokens, scores):
        raise KeyError("mine")

    added, removed = spy(monkeypatch, Engine, "add"), spy(monkeypatch, Engine, "remove")
    with pytest.raises(KeyError, match="mine"):
        model.generate(**BATCH, **NEW_TOKENS, stopping_criteria=[fail])
    assert len(added) == len(removed) == 3
    bench.generate(model)


@pytest.mark.parametrize(
    ("owner", "step"), [(Engine, "__init__"), (Engine, "check"), (transformers.GenerationConfig, "validate")]
)
def test_a_handlers_own_time_limit_is_not_taken_for_a_reason_to_fall_back(
    bench, model, monkeypatch, owner, step
):
    def expire(*_):
        patches.undo()
        raise TimeoutError

    before = signal.signal(signal.SIGALRM, expire)
    try:
        with monkeypatch.context() as patches:
            patches.setattr(owner, step, lambda *_, **__: signal.raise_signal(signal.SIGALRM))
            with pytest.raises(TimeoutError):
                model.generate(PROMPT, **NEW_TOKENS)
    finally:
        signal.signal(signal.SIGALRM, before)
    bench.generate(model)


def test_a_pipeline_with_stop_strings(bench, smollm2_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_folder, padding_side="left")
    pipeline = transformers.pipeline("text-generation", tiny_llama(vocab_size=49152), tokenizer=tokenizer)
    texts, options = ["Once upon a time", "Hello"], {"batch_size": 2, "do_sample": True, **NEW_TOKENS}
    whole = bench.agree(lambda: pipeline(texts, **options))[0][0]["generated_text"]
    stops = {"stop_strings": [whole[30:35]], "tokenizer": tokenizer}
    assert len(bench.agree(lambda: pipeline(texts, **options, **stops))[0][0]["generated_text"]) < len(whole)


def test_a_second_call_reuses_the_prefix(bench, model, monkeypatch):
    added = spy(monkeypatch, Engine, "add")
    for last in (1, 2):
        bench.generate(model, input_ids=torch.tensor([[*range(10, 80), last]]))
    assert [sequence.skipped for _, sequence in added] == [0, 64]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "does not do beam search"),
        ({"prompt_lookup_num_tokens": 2}, "does not do assisted generation"),
        ({"logits_processor": [lambda tokens, scores: -scores]}, "does not take 'logits_processor'"),
        ({"prefix_allowed_tokens_fn": lambda row, tokens: [4, 5]}, "take 'prefix_allowed_tokens_fn'"),
        ({"guidance_scale": 0.0}, "does not implement 'guidance_scale'"),
        ({"position_ids": torch.arange(0, 14, 2)[None]}, "does not take 'position_ids'"),
        ({"input_ids": None, "inputs_embeds": torch.ones(1, 3, 48)}, "does not take 'inputs_embeds'"),
        ({"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1, 0]])}, "more than padding on the left"),
        ({"input_ids": torch.full((1, 512), 3), "max_new_tokens": 1}, "longer than the context"),
        ({"input_ids": torch.full((257, 1), 3), "max_new_tokens": 1}, "more than 256 rows"),
    ],
)
def test_a_call_beyond_the_engine_runs_on_transformers_and_is_logged_once(
    bench, model, caplog, options, reason
):
    for _ in range(2):
        bench.generate(model, "transformers", **options)
    assert caplog.text.count(reason) == 1


def test_scores_and_caches_come_from_transformers(bench, model):
    def scores():
        output = model.generate(PROMPT, **NEW_TOKENS, return_dict_in_generate=True, output_scores=True)
        return torch.cat(output.scores)

    def cached_length():
        model.generate(PROMPT, **NEW_TOKENS, cache=(cache := transformers.DynamicCache()))
        return cache.get_seq_length()

    bench.agree(scores, "transformers")
    assert bench.agree(cached_length, "transformers") == 18


def test_an_assistant_is_part_of_its_fallback(bench, model):
    bench.generate(model, "transformers", assistant_model=tiny_llama(num_hidden_layers=1))
    assert len(bench.places) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 3},
        {"do_sample": True, "temperature": 0.0},
        {"max_new_tokens": None, "max_length": 3},
        {"num_return_sequences": 2},
        {"stop_strings": ["a"]},
        {"input_ids": torch.tensor([[99]])},
        {"input_ids": [[1, 2]]},
    ],
    ids=str,
)
def test_bad_arguments_raise_what_transformers_raises(bench, model, options):
    def call():
        streamer = Recorder()
        with pytest.raises((ValueError, IndexError, AttributeError)) as caught:
            model.generate(**{"input_ids": PROMPT, **NEW_TOKENS, **options}, streamer=streamer)
        return caught.type, str(caught.value), streamer.seen

    bench.agree(call, "transformers")


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.3, "num_return_sequences": 2}])
def test_a_draft_model_changes_no_token(monkeypatch, model, tmp_path, options):
    model.save_pretrained(tmp_path)
    bench, engines = Bench(monkeypatch, draft=str(tmp_path)), set()
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: engines.add(engine) or step(engine))
    bench.generate(model, max_new_tokens=40, **options)
    [engine] = engines
    assert 0 < engine.drafts.accepted < engine.drafts.drafted


def test_a_batch_that_the_cache_cannot_hold_falls_back(monkeypatch, model, caplog):
    bench = Bench(monkeypatch, cache_bytes=100_000)  # four blocks, whose values the kernels pad to 32
    bench.generate(model)
    bench.generate(model, "transformers", **BATCH)
    assert "--cache-memory" in caplog.text


def test_weights_apply_and_the_summary_says_so(monkeypatch):
    bench, model = Bench(monkeypatch, Weights.INT4), tiny_decoder("qwen3")
    bench.accelerator.prepare()
    assert "Qwen3ForCausalLM on the engine: int4 weights" in bench.accelerator.details["accelerate"]
    built = spy(monkeypatch, Engine, "__init__")
    rounded = model.generate(**BATCH, **NEW_TOKENS)
    with bench.unpatched():
        assert not torch.equal(rounded, model.generate(**BATCH, **NEW_TOKENS))
    assert (bench.places, built) == (["engine"], [])


def test_rounded_weights_sample_from_their_own_distribution_and_keep_to_a_seed(monkeypatch, model):
    def shares():
        torch.manual_seed(0)
        options = {"do_sample": True, "top_k": 6, "num_return_sequences": 250}
        drawn = [model.generate(PROMPT, max_new_tokens=1, **options)[:, -1] for _ in range(8)]
        return torch.cat(drawn).bincount(minlength=99) / 2000

    Bench(monkeypatch, Weights.INT8)
    logits, found = spy(monkeypatch, Decoder, "logits"), shares()
    assert torch.equal(found, shares())
    best = logits[0][1][0].topk(6)
    assert set(found.nonzero()[:, 0].tolist()) == set(best.indices.tolist())
    torch.testing.assert_close(found[best.indices], best.values.softmax(0), atol=0.03, rtol=0)


def test_another_version_of_transformers_falls_back_with_a_notice(bench, model, monkeypatch, caplog):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.51.3")
    bench.generate(model, "transformers")
    assert "this environment has 4.51.3" in caplog.text


def test_an_engine_that_cannot_be_imported_falls_back_with_a_notice(bench, model, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "handrail.patches.accelerate.dispatch", None)
    bench.generate(model, "transformers")
    assert "the engine cannot be imported in this environment" in caplog.text


def test_code_that_does_not_use_torch_does_not_import_it():
    code = """if True:
        import sys
        from types import SimpleNamespace
        from handrail.patches.accelerate.install import Acceleration, Scopes, UserCodeLock
        from handrail.patches.accelerate.install import install_accelerator
        front = SimpleNamespace(tell=print)
        install_accelerator(Acceleration(), front, UserCodeLock(), Scopes()).prepare()
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
