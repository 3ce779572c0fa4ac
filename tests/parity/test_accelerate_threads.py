"""Calls that are open together, from the user's threads or under --overlap, keep to their own answers."""

import asyncio
import importlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial

import psutil
import pytest
import torch
import transformers

from handrail.engine.engine import Engine
from handrail.engine.ops.reference import TorchOps
from handrail.engine.runner import ModelRunner
from handrail.patches.accelerate import decoding, weights
from tests.support.acceleration import NEW_TOKENS, PROMPT, Bench, Recorder, left_padded, spy
from tests.support.architectures import tiny_model
from tests.support.checkpoints import save_adapter, tiny_llama
from tests.support.servers import wait_until


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch, overlaps=True)


@pytest.fixture
def model():
    return tiny_llama(eos_token_id=None, pad_token_id=0)


@pytest.fixture(params=["cpu", "as a gpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, model, monkeypatch):
    if request.param == "as a gpu":
        monkeypatch.setattr(decoding, "_SYNCHRONOUS_DEVICES", ())
    return model.to("cuda" if request.param == "cuda" else "cpu").device


def in_threads(calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result(120) for future in [pool.submit(call) for call in calls]]


def overlap(bench, monkeypatch, requests):
    """Runs them in order, each with the turn. The engine starts once all have had it and given it up."""
    begun, step = [], Engine.step

    def held_back(engine):
        wait_until(
            lambda: (len(begun) == len(requests) and bench.code_lock._holder is None) or begun[-1] is None
        )
        begun.append(None)
        return step(engine)

    def in_turn(index):
        wait_until(lambda: len(begun) >= index)
        with bench.code_lock.held():
            begun.append(index)
            return requests[index]()

    with monkeypatch.context() as patches:
        patches.setattr(Engine, "step", held_back)
        return in_threads([partial(in_turn, index) for index in range(len(requests))])


def alone(bench, requests):
    with bench.unpatched():
        return [request() for request in requests]


def test_sixteen_seeded_requests_share_steps_and_get_their_own_tokens(bench, model, monkeypatch, device):
    def request(seed):
        torch.manual_seed(seed)
        first = model.generate(PROMPT.to(device) + seed, **NEW_TOKENS, do_sample=bool(seed % 4))
        second = model.generate(first, attention_mask=torch.ones_like(first), **NEW_TOKENS, do_sample=True)
        return second.tolist(), torch.rand((), device=device).item()

    requests, steps = [partial(request, seed) for seed in range(16)], spy(monkeypatch, Engine, "step")
    assert overlap(bench, monkeypatch, requests) == alone(bench, requests)
    assert bench.places == ["engine"] * 32
    assert max(len(advanced) for _, advanced in steps) == 16


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "granitemoehybrid", "lfm2"])
def test_chats_with_any_kind_of_layer_share_steps_across_adapters(bench, monkeypatch, tmp_path, family):
    """A second turn follows what the first has left in the caches, with the same adapter or without."""
    tiny_model(family, eos_token_id=None, pad_token_id=0, tie_word_embeddings=False).save_pretrained(tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)  # with its default attention
    names = {name.rpartition(".")[2] for name, one in base.named_modules() if type(one) is torch.nn.Linear}
    names &= {"q_proj", "o_proj", "in_proj", "in_proj_qkv", "up_proj", "w1"}
    adapted = save_adapter(base, tmp_path / "adapter", target_modules=sorted(names))

    def request(index):
        torch.manual_seed(index)
        tokens = torch.randint(3, 90, (1, 30 + index))
        for name in (("default", "__base__")[index >> turn & 1] for turn in range(2)):
            options = {"adapter_names": [name], "max_new_tokens": 5, "do_sample": index == 3}
            tokens = adapted.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        return tokens.tolist()

    requests, steps = [partial(request, index) for index in range(4)], spy(monkeypatch, Engine, "step")
    assert overlap(bench, monkeypatch, requests) == alone(bench, requests)
    assert bench.places == ["engine"] * 8
    assert max(len(advanced) for _, advanced in steps) == 4


def test_unseeded_requests_differ(bench, model, monkeypatch):
    def request():
        return str(model.generate(PROMPT, max_new_tokens=24, do_sample=True, temperature=9.0).tolist())

    answers = overlap(bench, monkeypatch, [request] * 4) + overlap(bench, monkeypatch, [request] * 4)
    assert len(set(answers)) == 8


def test_callbacks_run_on_their_thread_with_the_turn_held(bench, model, monkeypatch, device):
    def request(length, expects_turn=True):
        caller, streamer = threading.get_ident(), Recorder()

        def stop(tokens, scores):
            assert (threading.get_ident(), bench.code_lock.can_yield) == (caller, expects_turn)
            return tokens.shape[1] == length

        torch.manual_seed(length)
        callbacks = {"stopping_criteria": [stop], "streamer": streamer}
        model.generate(PROMPT.to(device), **NEW_TOKENS, do_sample=True, **callbacks)
        return streamer.seen

    found = overlap(bench, monkeypatch, [partial(request, length) for length in range(10, 16)])
    assert found == alone(bench, [partial(request, length, False) for length in range(10, 16)])
    assert set(bench.places) == {"engine"}


def negate_weights(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(-1.5)


def test_a_request_keeps_the_prompt_adapter_and_weights_that_it_began_with(
    bench, model, monkeypatch, tmp_path
):
    adapted, prompt = save_adapter(model, tmp_path), PROMPT.clone()

    def ask():
        return adapted.generate(prompt, **NEW_TOKENS).tolist()

    def edit_and_ask():
        negate_weights(adapted)
        prompt.add_(1)
        return ask()

    before = alone(bench, [ask])
    assert overlap(bench, monkeypatch, [ask, edit_and_ask]) == before + alone(bench, [ask])
    assert bench.places == ["engine"] * 2


def test_an_edit_to_tensors_that_a_gpu_shares_fails_the_call(model, monkeypatch):
    monkeypatch.setattr(weights, "choose_ops", lambda kind, *_, **__: TorchOps(kind))
    bench = Bench(monkeypatch, overlaps=False)  # which on a CPU, too, makes no private copies
    requests = [partial(model.generate, PROMPT, **NEW_TOKENS), partial(negate_weights, model)]
    with pytest.raises(RuntimeError, match="Another request edited the model's weights"):
        overlap(bench, monkeypatch, requests)


@pytest.fixture
def yields(bench):
    """Gains an item whenever the turn, which the test holds, is given up."""
    found, yielded = [], bench.code_lock.yielded

    @contextmanager
    def counted():
        found.append(1)
        with yielded():
            yield

    bench.code_lock.yielded = counted
    with bench.code_lock.held():
        yield found


def test_the_turn_is_kept_in_a_fallback_and_in_an_event_loop(bench, model, yields):
    async def in_a_loop():
        bench.generate(model)

    def generate_within(tokens, scores):
        model.generate(PROMPT, max_new_tokens=1)
        return scores

    bench.generate(model, "transformers", logits_processor=[generate_within])
    asyncio.run(in_a_loop())
    assert not yields
    bench.generate(model)
    assert yields == [1]


def test_the_turn_is_kept_under_the_locks_of_an_import_and_a_cached_property(
    bench, model, yields, tmp_path, monkeypatch
):
    class Lazy:
        @cached_property
        def warm(self):
            return bench.generate(model)

    (tmp_path / "warming.py").write_text("import sys\nsys.warm_up()")
    monkeypatch.setattr(sys, "warm_up", partial(bench.generate, model), raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules[importlib.import_module("warming").__name__]
    assert Lazy().warm
    assert not yields


def test_a_call_from_a_callback_keeps_the_turn(bench, model, yields, tmp_path):
    """The next request would find the outer call's `adapter_names=` on its model."""

    def consult(tokens, scores):
        before = len(yields)
        model.generate(PROMPT, max_new_tokens=1)
        return len(yields) == before

    adapted, options = save_adapter(model, tmp_path), {"adapter_names": ["__base__"], **NEW_TOKENS}
    assert adapted.generate(PROMPT, **options, stopping_criteria=[consult]).shape == (1, 8)


def test_requests_with_adapter_names_share_steps_and_hide_them_from_the_others(
    bench, model, monkeypatch, tmp_path
):
    adapted = save_adapter(model, tmp_path, task_type="CAUSAL_LM")

    def request(**options):
        def look(tokens, scores):
            seen.append(adapted(tokens).logits[0, -1, 0].item())
            return False

        seen = [adapted(PROMPT).logits[0, -1, 0].item()]
        return adapted.generate(PROMPT, **NEW_TOKENS, **options, stopping_criteria=[look]).tolist(), seen

    base, named = (partial(request, adapter_names=[name]) for name in ("__base__", "default"))
    requests, steps = [base, request, named, base], spy(monkeypatch, Engine, "step")
    found = overlap(bench, monkeypatch, requests)
    assert found == alone(bench, requests)
    assert found[0] != found[1]
    assert bench.places == ["engine"] * 4
    assert max(len(advanced) for _, advanced in steps) == 4


@pytest.mark.parametrize("cache_bytes", [None, 100_000], ids=["roomy", "cramped"])
def test_the_users_own_threads_generate_at_once(monkeypatch, model, cache_bytes):
    def ask(first):
        streamer = Recorder() if first % 2 else None
        batch = left_padded(list(range(first, first + 25)), [first])
        return model.generate(**batch, max_new_tokens=20, streamer=streamer).tolist()

    bench, calls = Bench(monkeypatch, cache_bytes=cache_bytes), [partial(ask, first) for first in range(1, 9)]
    assert in_threads(calls) == alone(bench, calls)
    assert bench.places == ["engine"] * 8


def test_a_callback_may_generate_although_its_own_call_fills_the_cache(monkeypatch, model):
    def call():
        def consult(tokens, scores):
            inner.append(model.generate(tokens.flip(1), max_new_tokens=3).tolist())
            return False

        inner, prompt = [], torch.arange(1, 71)[None]
        return model.generate(prompt, max_new_tokens=4, stopping_criteria=[consult]).tolist(), inner

    Bench(monkeypatch, cache_bytes=70_000).agree(call)


@pytest.mark.skipif(sys.platform != "linux" or torch.get_num_threads() < 2, reason="needs GNU OpenMP's teams")
def test_a_call_leaves_no_openmp_team_to_slow_another_threads(bench, model):
    model.generate(PROMPT, **NEW_TOKENS)
    torch.ones(2**20).sum()
    with_team = {thread.id for thread in psutil.Process().threads()}
    model.generate(PROMPT, **NEW_TOKENS)
    wait_until(lambda: with_team - {thread.id for thread in psutil.Process().threads()}, timeout_s=10)


def test_a_failed_step_ends_every_open_call_and_the_next_one_works(bench, model, monkeypatch):
    def ask():
        with pytest.raises((MemoryError, RuntimeError), match="no memory"):
            model.generate(PROMPT, **NEW_TOKENS)

    def fail(*arguments):
        raise MemoryError("no memory")

    with monkeypatch.context() as patches:
        patches.setattr(ModelRunner, "compute", fail)
        overlap(bench, monkeypatch, [ask] * 3)
    bench.generate(model)


def test_a_call_that_runs_out_of_memory_fails_alone_with_torchs_error(bench, model, monkeypatch):
    def compute(runner, spans, *arguments):
        if any(span.length > 50 for span in spans.values()):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(runner, spans, *arguments)

    def ask_too_much():
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            model.generate(**left_padded([5], list(range(1, 80))), **NEW_TOKENS)

    def ask():
        return model.generate(PROMPT, **NEW_TOKENS).tolist()

    real = ModelRunner.compute
    monkeypatch.setattr(ModelRunner, "compute", compute)
    assert overlap(bench, monkeypatch, [ask, ask_too_much, ask])[::2] == alone(bench, [ask, ask])


def test_a_call_survives_a_change_of_the_default_type(bench, model):
    """`from_pretrained` changes it for the whole process while it loads a model in half precision."""
    expected = bench.generate(model)
    streamer = Recorder()
    streamer.put = lambda tokens: torch.set_default_dtype(torch.bfloat16)
    try:
        found = model.generate(input_ids=PROMPT, streamer=streamer, **NEW_TOKENS)
    finally:
        torch.set_default_dtype(torch.float32)
    assert (found.tolist(), bench.places[-1]) == (expected, "engine")
