"""Whole models on Triton's kernels and their graphs, against transformers and PEFT."""

import copy
from dataclasses import replace
from functools import partial
from itertools import repeat

import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.engine import Engine
from handrail.engine.models import build_network
from handrail.engine.ops.cuda import ops as cuda_ops
from handrail.engine.ops.cuda.ops import TritonOps
from handrail.engine.ops.reference import TorchOps
from handrail.engine.scheduler import SchedulerCapacity
from handrail.worker.runtimes.generate.adapters import read_adapter
from tests.support.adapters import KINDS, load_with_peft, train_adapter
from tests.support.architectures import tiny_model
from tests.support.checkpoints import (
    greedy_reference,
    greedy_run,
    tiny_decoder,
    tiny_llava_next,
    tiny_smolvlm,
)
from tests.support.engines import (
    PLACEHOLDER,
    Picture,
    assert_same_results,
    make_engine,
    make_prompt,
    transformers_inputs,
    words,
)
from tests.support.processors import tiny_seeing
from tests.sweep.pictures import WIDE, Chats, check_pictures
from tests.sweep.text import follow

HAS_GPU = torch.cuda.is_available()
# The interpreter takes a second for a step.
STEPS, LENGTHS = (40, (1, 20, 45, 300)) if HAS_GPU else (3, (1, 9))
CAPACITY = SchedulerCapacity(block_count=64, step_tokens=280)
MODELS = {
    "mistral": (lambda: tiny_decoder("mistral", sliding_window=9), []),
    "qwen2": (lambda: tiny_decoder("qwen2"), []),
    "qwen3": (lambda: tiny_decoder("qwen3", tie_word_embeddings=True), []),
    "smolvlm": (tiny_smolvlm, [(2, (32, 32))]),
    "llava_next": (tiny_llava_next, [(3, (30, 60))]),
    **{
        name: (partial(tiny_model, name), [])
        for name in ("gpt2", "gemma2", "gemma4_text", "gpt_oss", "qwen3_moe")
    },
}


@pytest.fixture
def replayed(monkeypatch):
    """For each graph that is replayed, whether it has adapters. On a CPU, a graph is just its function."""
    replays, make_capture = [], cuda_ops.GraphCapture if HAS_GPU else lambda device: lambda run: run

    def make_counting(device):
        capture = make_capture(device)

        def count(run):
            replay = capture(run)
            return lambda: (replays.append(bool(run.args[1])), replay())

        return count

    monkeypatch.setattr(cuda_ops, "GraphCapture", make_counting)
    return replays


def start_engine(model, device, dtype=torch.float32, weights=Weights.EXACT):
    return make_engine(model, TritonOps(weights, "triton", device, dtype), CAPACITY)


def expected_for(model, parts, prompt, steps=STEPS):
    return greedy_reference(model, transformers_inputs(model, parts, prompt), steps)


@pytest.mark.parametrize("name", MODELS if HAS_GPU else ["qwen3", "smolvlm", "gpt_oss"])
def test_float32_gives_transformers_logits(device, replayed, name):
    make_model, pictures = MODELS[name]
    model = make_model()
    engine = start_engine(model, device)
    lengths = [min(count, engine.network.decoder.context_tokens - STEPS - 2) for count in LENGTHS]
    conversations = [[words(count), *(Picture(*one) for one in pictures), words(2)] for count in lengths]
    prompts = [make_prompt(engine, parts) for parts in conversations]
    expected = list(map(expected_for, repeat(model), conversations, prompts))
    assert_same_results(greedy_run(engine, prompts, STEPS), expected)
    assert len(replayed) >= STEPS - 1


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["qwen3", "llava_next"])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@torch.inference_mode()
def test_half_types_lose_no_more_than_in_transformers(device, name, half):
    make_model, pictures = MODELS[name]
    model = make_model()
    half_model = copy.deepcopy(model).to(device)
    for parameter in half_model.parameters():  # as on loading: the rotary frequencies stay in float32
        parameter.data = parameter.data.to(half)
    engine = start_engine(model, device, half)
    conversations = [[words(count), *(Picture(*one) for one in pictures), words(2)] for count in LENGTHS]
    prompts = [make_prompt(engine, parts) for parts in conversations]
    ours = theirs = 0
    results = greedy_run(engine, prompts, STEPS)
    for parts, prompt, (tokens, logits) in zip(conversations, prompts, results, strict=True):
        # A near tie may fall either way, so transformers is given the engine's tokens.
        tokens = tokens[: [*tokens[:-1], PLACEHOLDER].index(PLACEHOLDER) + 1]  # it would look for a picture
        inputs = transformers_inputs(model, parts, replace(prompt, tokens=prompt.tokens + tokens[:-1]))
        placed = {
            key: one.to(device, half if one.is_floating_point() else None) for key, one in inputs.items()
        }
        exact = model(**inputs).logits[0, -len(tokens) :]
        ours += (logits[: len(tokens)] - exact).square().sum()
        theirs += (half_model(**placed).logits[0, -len(tokens) :].cpu() - exact).square().sum()
    assert ours.sqrt() < 1.1 * theirs.sqrt()


@pytest.mark.parametrize("is_captured", [True, False])
def test_all_that_peft_saves_shares_a_batch_with_the_base(device, replayed, is_captured, tmp_path):
    """An adapter's own norms keep a step out of the graphs."""
    with_norms = ["saved norms and layers"]
    others = [name for name in KINDS if name not in with_norms] if HAS_GPU else ["DoRA", "saved tables"]
    kinds = {name: KINDS[name] for name in (others if is_captured else [*with_norms, "own biases"])}
    model, steps = tiny_decoder("qwen3", attention_bias=True), min(STEPS, 16)
    engine = start_engine(model, device)
    prompts, expected = [], []
    for name, options in {"base": {}, **kinds}.items():
        oracle, adapter, grows = model, None, options.get("grows", 0)
        if options:
            folder = train_adapter(model, tmp_path / name, **options)
            oracle, adapter = load_with_peft(model, folder, grows), read_adapter(folder, engine.network)
        parts = [[5, 7, 98 + grows, *words(2)]]
        prompts.append(make_prompt(engine, parts, adapter))
        expected.append(expected_for(oracle, parts, prompts[-1], steps))
    assert_same_results(greedy_run(engine, prompts, steps), expected)
    assert set(replayed) == ({True} if is_captured else set())


def test_transformers_modules_are_captured_with_adapters(device, replayed, tmp_path):
    """A row of the output layer's adapter keeps its step out of the graphs."""
    model, parts = tiny_model("granite", num_hidden_layers=1), [words(5)]
    engine = start_engine(model, device)
    for name, targets in {"inner": ["q_proj", "down_proj"], "outer": ["q_proj", "lm_head"]}.items():
        folder = train_adapter(model, tmp_path / name, target_modules=targets)
        prompts = [make_prompt(engine, parts, one) for one in (None, read_adapter(folder, engine.network))]
        expected = map(expected_for, (model, load_with_peft(model, folder)), repeat(parts), prompts)
        replayed.clear()
        assert_same_results(greedy_run(engine, prompts, STEPS), list(expected))
        assert set(replayed) == ({True} if name == "inner" else set())


@pytest.mark.parametrize("name", ["lfm2", "phi3"] if HAS_GPU else ["lfm2"])
def test_models_whose_steps_need_the_host_run_without_graphs_and_say_so(device, replayed, name, caplog):
    model, parts = tiny_model(name), [words(9)]
    engine = start_engine(model, device)
    assert "no CUDA graphs: the model" in caplog.text
    prompt, steps = make_prompt(engine, parts), min(STEPS, 16)
    assert_same_results(greedy_run(engine, [prompt], steps), [expected_for(model, parts, prompt, steps)])
    assert not replayed


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_replies_about_pictures_are_captured_with_their_positions(device, replayed, name):
    """The interpreter would take minutes, so with no card a graph is the function on plain torch."""

    class PlainGraphs(TorchOps):
        def capture(self, run, *_):
            return lambda *step: replayed.append(False) or run(*step)

    model, processor = tiny_seeing(name)
    ops = TritonOps(Weights.EXACT, "triton", device) if HAS_GPU else PlainGraphs(Weights.EXACT)
    check_pictures(
        model, Chats(processor).open(build_network(model.config.to_dict(), model.state_dict(), ops))
    )
    assert replayed


@pytest.mark.parametrize("weights", [Weights.INT8, Weights.INT4, Weights.NF4] if HAS_GPU else [Weights.NF4])
@pytest.mark.usefixtures("replayed")
def test_quantised_weights_give_the_logits_of_the_plain_path(device, weights):
    model = tiny_decoder("qwen3")
    engines = start_engine(model, device, weights=weights), make_engine(model, TorchOps(weights))
    prompts = [make_prompt(engines[0], [words(count)]) for count in LENGTHS]
    assert_same_results(*(greedy_run(engine, prompts, STEPS) for engine in engines))


@pytest.mark.cuda
def test_a_model_that_cannot_be_captured_runs_without_graphs_and_says_so(device, monkeypatch, caplog):
    def multiply_and_read(weight, rows, out, added, multiply=cuda_ops.multiply_floats):
        multiply(weight, rows, out, added)
        out.sum().item()

    monkeypatch.setattr(cuda_ops, "multiply_floats", multiply_and_read)
    model, parts = tiny_decoder("qwen3"), [words(9)]
    engine = make_engine(model, TritonOps(Weights.EXACT, "triton", device), CAPACITY)
    assert "no CUDA graphs" in caplog.text
    prompt = make_prompt(engine, parts)
    assert_same_results(greedy_run(engine, [prompt], STEPS), [expected_for(model, parts, prompt)])
    assert torch.rand(3, device=device).isfinite().all()  # torch's generator knows that the capture is over


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "qwen2_5_vl", "internvl"] if HAS_GPU else ["gemma3"])
@pytest.mark.usefixtures("replayed")
@torch.inference_mode()
def test_a_models_own_tower(device, dtype, name):
    model, processor = tiny_seeing(name)
    chats, ops = Chats(processor), TritonOps(Weights.EXACT, "triton", device, dtype)
    opened = chats.open(build_network(model.config.to_dict(), model.state_dict(), ops))
    if HAS_GPU and dtype is torch.float32:
        check_pictures(model, opened)
    ((tokens, logits),) = greedy_run(Engine(opened.network, CAPACITY), [opened.prompt((WIDE,))], 2)
    expected = follow(model, chats.inputs((WIDE,)), tokens)
    assert (logits - expected).norm() / expected.norm() < max(30 * torch.finfo(dtype).eps, 1e-4)
