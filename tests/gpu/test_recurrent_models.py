"""Models with recurrent layers between Triton's kernels. Such an engine warms up, and plans a step ahead."""

import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.engine import Engine, Prompt
from handrail.engine.models import build_module_network
from handrail.engine.models.modules import attention, loading, masks
from handrail.engine.ops.cuda.ops import TritonOps
from handrail.engine.scheduler import SchedulerCapacity
from tests.gpu.test_look_ahead import CRAMPED, ROOMY, AsynchronousOps, on_the_cpu, write
from tests.gpu.test_without_card import run_steps, text_prompts
from tests.support.checkpoints import greedy_run
from tests.support.engines import mean_divergence, words
from tests.support.fake_cuda import CARDS, CUDA, fake_gpu
from tests.support.recurrent import MODELS, check, make_model

HAS_GPU = torch.cuda.is_available()


def start_engine(model, device, dtype, capacity):
    ops = (
        TritonOps(Weights.EXACT, "", device, dtype)
        if device.type == "cuda"
        else AsynchronousOps(Weights.EXACT)
    )
    return Engine(build_module_network(model.config.to_dict(), model.state_dict(), ops), capacity)


@pytest.mark.parametrize("capacity", [ROOMY, CRAMPED], ids=["roomy", "cramped"])
def test_steps_ahead_and_a_step_without_memory_leave_true_states(device, monkeypatch, capacity):
    model, texts = make_model("qwen3_5_text"), [words(count) for count in (31, 1, 45, 32)]
    engine, plain = start_engine(model, device, torch.float32, capacity), on_the_cpu(model)
    replies = write(engine, list(map(Prompt, texts)))
    assert replies == write(plain, list(map(Prompt, texts)))

    turns = [Prompt([*text, *reply, 5]) for text, reply in zip(texts, replies, strict=True)]
    compute, steps = engine._runner.compute, iter(range(1000))

    def run_out(*arguments):
        logits = compute(*arguments)  # so the states have moved on
        if next(steps) == 3:
            raise torch.OutOfMemoryError
        return logits

    monkeypatch.setattr(engine._runner, "compute", run_out)
    found, expected = write(engine, turns, 8), write(on_the_cpu(model), turns, 8)
    expected[found.index(None)] = None
    assert found == expected


@pytest.mark.cuda
@pytest.mark.parametrize("name", MODELS)
def test_float32_gives_transformers_logits_in_a_batch_and_in_the_next_turn(device, name):
    model, texts = make_model(name), [words(count) for count in (1, 20, 93, 300)]
    engine = start_engine(model, device, torch.float32, SchedulerCapacity(64, 140))
    replies = check(engine, [model] * 4, list(map(Prompt, texts)), 40)
    turns = [Prompt(text + reply + words(3)) for text, reply in zip(texts, replies, strict=True)]
    check(engine, [model] * 4, turns)


@pytest.mark.cuda
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@torch.inference_mode()
def test_half_types_stay_near_float32(device, name, half):
    model, text = make_model(name), words(93)
    engine = start_engine(model, device, half, SchedulerCapacity(64, 40))
    [(reply, logits)] = greedy_run(engine, [Prompt(text)], 40)
    exact = model(torch.tensor([text + reply[:-1]])).logits[0, -40:]
    assert mean_divergence(exact, logits) < 0.01 * mean_divergence(exact, exact.roll(1, 1))


@pytest.mark.skipif(HAS_GPU, reason="the card itself shows this")
@pytest.mark.parametrize("name", MODELS)
def test_states_stay_on_the_device_and_a_step_waits_only_for_its_tokens(monkeypatch, name):
    model = make_model(name)
    # These two read values at the load.
    monkeypatch.setattr(loading, "prove", lambda *_: None)
    monkeypatch.setattr(attention, "find_reach", lambda *_, **__: masks.Reach())
    with fake_gpu(monkeypatch, CARDS["H100"]) as gpu:
        engine = start_engine(model, CUDA, torch.bfloat16, SchedulerCapacity(64, 300))
        gpu.host_copies = 0
        with gpu.without_waiting():
            steps = run_steps(engine, text_prompts()[2:])
    assert 0 < gpu.host_copies <= steps
