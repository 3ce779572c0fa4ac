"""What can be learnt of the CUDA path with no card: whole steps on fake tensors, and their kernels compiled.

Neither shows results, races or speed.
"""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import transformers

from handrail.core.specs import Weights
from handrail.engine import runner
from handrail.engine.adapters import assemble_adapter
from handrail.engine.engine import Engine, Prompt
from handrail.engine.models import build_network, fused
from handrail.engine.models.modules import attention, masks
from handrail.engine.ops.cuda import kv_cache, ops
from handrail.engine.ops.cuda.ops import TritonOps
from handrail.engine.ops.devices import size_steps, upload
from handrail.engine.ops.interface import Activation
from handrail.engine.ops.reference import TorchOps
from handrail.engine.sampling import Draw, Sampler
from handrail.engine.scheduler import SchedulerCapacity
from handrail.worker.runtimes.generate.adapters import read_adapter
from tests.support.adapters import KINDS, train_adapter
from tests.support.architectures import tiny_model
from tests.support.checkpoints import tiny_decoder, tiny_llava_next, tiny_smolvlm
from tests.support.engines import Picture, make_engine, make_prompt, words
from tests.support.experts import lazy_experts
from tests.support.fake_cuda import CARDS, CUDA, HostWaitError, WrongDeviceError, fake_gpu
from tests.support.launches import measure_shared_bytes

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the card itself shows this")

CAPACITY = SchedulerCapacity(block_count=64, step_tokens=300)
FORMATS = [Weights.EXACT, Weights.INT8, Weights.INT4, Weights.NF4]
QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
SHAPES = {
    "Qwen3-8B": transformers.Qwen3Config(**QWEN3_8B, num_hidden_layers=1),
    "heads of 64": transformers.Qwen2Config(
        **QWEN3_8B | {"num_attention_heads": 14, "num_key_value_heads": 2, "head_dim": 64},
        num_hidden_layers=1,
    ),
    "heads of 256": transformers.MistralConfig(
        **QWEN3_8B | {"num_attention_heads": 16, "head_dim": 256}, num_hidden_layers=1, sliding_window=4096
    ),
}


class Drawer:
    """Asks for one of the kinds of sampling."""

    KINDS = (
        Draw(Sampler(), ()),
        Draw(Sampler(0.7, top_k=20, top_p=0.9, repetition_penalty=1.1), (), alternatives=3),
        Draw(Sampler(0.7, top_p=0.9, presence_penalty=1), (), [5], np.full(8, 255, np.uint8)),
        Draw(Sampler(0.7, min_p=0.1, typical_p=0.9, logit_bias={5: 1}), (), alternatives=0),
    )

    def __init__(self, number):
        self.draw = self.KINDS[number % len(self.KINDS)]

    def describe_draw(self, history):
        return replace(self.draw, history=history)

    def accept(self, drawn):
        return drawn.token


def run_steps(engine, prompts):
    """Each prompt joins those that are decoding, and at the end all decode. Returns the number of steps."""
    sequences, steps = [], 0
    for number, prompt in enumerate(prompts):
        sequences.append(engine.add(prompt, Drawer(number)))
        while len(sequences[-1].tokens) < len(prompt.tokens) + 2:
            engine.step()
            steps += 1
    for sequence in sequences:
        engine.remove(sequence)
    return steps


def text_prompts(adapters=(None,)):
    return [
        Prompt(words(count), adapter=adapters[n % len(adapters)]) for n, count in enumerate((9, 400, 1, 70))
    ]


def start_engine(model, kind=TritonOps, weights=Weights.EXACT):
    return make_engine(model, kind(weights, "", CUDA, torch.bfloat16), CAPACITY)


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        pytest.param(*pair, marks=[pytest.mark.quick] * (pair == (TritonOps, Weights.NF4)))
        for pair in product([TritonOps, TorchOps], FORMATS)
    ],
)
def test_a_step_waits_only_for_one_copy_of_its_tokens(monkeypatch, tmp_path, kind, weights):
    model = tiny_decoder("qwen3", attention_bias=True)
    folders = [train_adapter(model, tmp_path / name, **KINDS[name]) for name in ("DoRA", "own biases")]
    with fake_gpu(monkeypatch, CARDS["H100"]) as gpu:
        engine = start_engine(model, kind, weights)
        prompts = text_prompts([None, *(read_adapter(folder, engine.network) for folder in folders)])
        gpu.host_copies = 0
        with gpu.without_waiting():
            steps = run_steps(engine, prompts)
    assert 0 < gpu.host_copies <= steps
    assert bool(gpu.launches) == bool(gpu.replays) == (kind is TritonOps)


@pytest.mark.parametrize("name", ["gpt2", "gemma4_text", "gpt_oss", "deepseek_v3"])
def test_transformers_modules_are_captured_and_do_not_wait(monkeypatch, name):
    def find_on_cpu(mask, **options):  # a mask's values are needed
        return masks.find_reach(replace(mask, device=torch.device("cpu")), **options)

    model = tiny_model(name)
    monkeypatch.setattr(attention, "find_reach", find_on_cpu)
    # Fake positions would pass for those of several sequences.
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
    with fake_gpu(monkeypatch, CARDS["H100"]) as gpu:
        engine = start_engine(model)
        with gpu.without_waiting():
            run_steps(engine, [Prompt(words(count)) for count in (9, 100, 1)])
    assert gpu.replays


@pytest.mark.parametrize("kind", [TritonOps, TorchOps])
@pytest.mark.parametrize(("make_model", "tiles"), [(tiny_smolvlm, (2,)), (tiny_llava_next, (3, (30, 60)))])
def test_pictures_stay_on_the_device(monkeypatch, kind, make_model, tiles):
    model = make_model()
    with fake_gpu(monkeypatch, CARDS["H100"]):
        engine = start_engine(model, kind)
        run_steps(engine, [make_prompt(engine, [words(5), Picture(*tiles), words(2)]) for _ in range(2)])


@pytest.mark.parametrize("kind", [TritonOps, TorchOps])
def test_all_that_peft_saves_reaches_the_device(monkeypatch, tmp_path, kind):
    """An adapter's own embeddings, and the scores of a prompt, are waited for."""
    model = tiny_decoder("qwen3", attention_bias=True)
    folders = [train_adapter(model, tmp_path / name, **options) for name, options in KINDS.items()]
    with fake_gpu(monkeypatch, CARDS["H100"]):
        engine = start_engine(model, kind)
        scored = []
        engine.add(Prompt(words(9)), Drawer(0), scored.append)
        for folder in folders:
            run_steps(engine, [Prompt([5, 7, 9], adapter=read_adapter(folder, engine.network))])
    assert [logits.shape for logits in scored] == [(8, 99)]


def in_each_product(mistake):
    return ops, "multiply_floats", lambda weight, rows, out, added: mistake(rows)


MISTAKES = {
    "a kernel is given the host's numbers": (kv_cache, "upload", lambda values, _: torch.as_tensor(values)),
    "torch is given the host's numbers": in_each_product(lambda rows: rows * torch.ones(rows.shape)),
    "an upload waits": (runner, "upload", lambda values, device: torch.as_tensor(values).to(device)),
    "rows are chosen by a list": (fused, "take_rows", lambda rows, wanted: rows[wanted]),
    "rows are chosen by a mask": (fused, "take_rows", lambda rows, _: rows[rows[:, 0] > 0]),
    "rows are copied to the host": (fused, "take_rows", lambda rows, _: rows.cpu()),
    "rows are read as a list": (fused, "take_rows", lambda rows, _: rows.tolist()),
    "a graph reads a value": in_each_product(lambda rows: rows.sum().item()),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_found(monkeypatch, mistake):
    model = tiny_decoder("qwen3")

    def serve(gpu):
        if MISTAKES[mistake][0] is not fused:  # its warm-up, which may wait, would meet those first
            monkeypatch.setattr(*MISTAKES[mistake])
        engine = start_engine(model)
        monkeypatch.setattr(*MISTAKES[mistake])
        with gpu.without_waiting():
            run_steps(engine, text_prompts())

    error = WrongDeviceError if " is given " in mistake else HostWaitError
    with fake_gpu(monkeypatch, CARDS["H100"]) as gpu, pytest.raises(error):
        serve(gpu)


# transformers' modules run in inference mode.
HOST_USES = {
    "an upload": lambda rows: upload([1], rows.device),
    "a copy in inference mode": torch.inference_mode()(lambda rows: torch.ones(3).to(rows.device)),
    "a branch in inference mode": torch.inference_mode()(lambda rows: bool(rows.sum() > 0)),
}


@pytest.mark.parametrize("use", HOST_USES)
def test_a_step_that_needs_the_host_runs_without_graphs_and_says_so(monkeypatch, caplog, use):
    monkeypatch.setattr(*in_each_product(HOST_USES[use]))
    model = tiny_decoder("qwen3")
    with fake_gpu(monkeypatch, CARDS["H100"]) as gpu:
        run_steps(start_engine(model), text_prompts())
    assert "no CUDA graphs" in caplog.text
    assert not gpu.replays


def record_launches(monkeypatch, card, config, dtype, formats):
    """Those of the load, with its graphs, and of steps with an adapter and without."""
    with torch.device("meta"):
        shapes = {
            name: one.shape
            for name, one in transformers.AutoModelForCausalLM.from_config(config).named_parameters()
        }
    matrices = {
        name.removesuffix(".weight"): (torch.zeros(16, shape[1]), torch.zeros(shape[0], 16))
        for name, shape in shapes.items()
        if name.endswith("_proj.weight")
    }
    with fake_gpu(monkeypatch, card) as gpu:
        tensors = {name: torch.empty(shape, device=CUDA, dtype=dtype) for name, shape in shapes.items()}
        for weights in formats:
            network = build_network(config.to_dict(), tensors, TritonOps(weights, "", CUDA, dtype))
            engine = Engine(network, SchedulerCapacity(4096, *size_steps(CUDA)))
            run_steps(engine, text_prompts([None, assemble_adapter(matrices, network)]))
    return gpu.launches


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("name", "dtype"), list(product(CARDS, ("float16", "bfloat16", "float32"))))
def test_every_launch_compiles_and_fits_in_shared_memory(monkeypatch, name, dtype, shape):
    """A live model and one on generate() keep their type, so bfloat16 reaches a T4 too."""
    card, formats = CARDS[name], FORMATS if shape == "Qwen3-8B" else [Weights.EXACT]
    launches = record_launches(monkeypatch, card, SHAPES[shape], getattr(torch, dtype), formats)
    needs = measure_shared_bytes(monkeypatch, launches, card)
    assert max(needs.values()) > 0
    assert not {launch: size for launch, size in needs.items() if size > card.shared_bytes}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("T4", "float16"), ("A100", "float32"), ("A100", "bfloat16"), ("L4", "bfloat16"), ("H100", "bfloat16")],
)
def test_experts_can_be_captured_compile_and_fit_in_shared_memory(monkeypatch, name, dtype):
    card, dtype = CARDS[name], getattr(torch, dtype)
    with fake_gpu(monkeypatch, card) as gpu:
        up, down = (
            torch.empty(32, *shape, device=CUDA, dtype=dtype) for shape in ((1024, 1024), (512, 1024))
        )
        layer = (lazy_experts(up, up[:, 0]), Activation.SILU_GATE, lazy_experts(down.mT))
        for weights, tokens in product(FORMATS[:3], (1, 200, 4096)):
            experts = TritonOps(weights, "", CUDA, dtype, borrows=True).experts(*layer)
            step = (up.new_empty(tokens, 1024), up.new_empty(tokens, 8).long(), up.new_empty(tokens, 8))
            gpu.capture(partial(experts, *step))
    assert 0 < max(measure_shared_bytes(monkeypatch, gpu.launches, card).values()) <= card.shared_bytes


def test_tiles_for_a_larger_card_do_not_fit(monkeypatch):
    launches = record_launches(monkeypatch, CARDS["H100"], SHAPES["heads of 256"], torch.float16, FORMATS[:1])
    assert max(measure_shared_bytes(monkeypatch, launches, CARDS["L4"]).values()) > CARDS["L4"].shared_bytes
