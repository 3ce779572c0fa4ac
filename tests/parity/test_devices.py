"""The code that runs on a GPU. Each test of it runs on the CPU too, in the same half types."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from transformers.models.llama import modeling_llama

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import Weights
from handrail.engine.blocks import Span
from handrail.engine.ops import choose_ops, paged
from handrail.engine.ops.interface import AttentionLayer, Heads, LowRankPart, RmsNorm, RowUpdate
from handrail.engine.ops.matrices import Codebook
from handrail.engine.ops.quantise import to_four_bits
from handrail.engine.ops.reference import TorchOps
from tests.support.checkpoints import greedy_run, tiny_decoder, tiny_llava_next, tiny_smolvlm
from tests.support.engines import PLACEHOLDER, Picture, make_engine, make_prompt, transformers_inputs, words

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
MODELS = {
    "mistral": (lambda: tiny_decoder("mistral", sliding_window=9), []),
    "qwen3": (lambda: tiny_decoder("qwen3"), []),
    "smolvlm": (tiny_smolvlm, [(2, (32, 32))]),
    "llava_next": (tiny_llava_next, [(3, (30, 60))]),
}


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def dtype(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def ops(request, dtype):
    torch.manual_seed(0)
    return TorchOps(Weights.EXACT, "torch", torch.device(request.param), dtype)


def relative_error(actual, expected):
    return float((actual.float().cpu() - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", MODELS)
@torch.inference_mode()
def test_half_types_lose_no_more_than_in_transformers(ops, name):
    make_model, pictures = MODELS[name]
    model = make_model()
    half_model = copy.deepcopy(model).to(ops.device)
    for parameter in half_model.parameters():  # as on loading: the rotary frequencies stay in float32
        parameter.data = parameter.data.to(ops.dtype)
    engine = make_engine(model, ops)
    conversations = [[words(count), *(Picture(*one) for one in pictures), words(2)] for count in (1, 20, 45)]
    prompts = [make_prompt(engine, parts) for parts in conversations]
    ours, theirs, exact = [], [], []
    for parts, prompt, (tokens, logits) in zip(
        conversations, prompts, greedy_run(engine, prompts, 24), strict=True
    ):
        # A near tie may fall either way, so transformers is given the engine's tokens.
        tokens = tokens[: [*tokens[:-1], PLACEHOLDER].index(PLACEHOLDER) + 1]  # it would look for a picture
        inputs = transformers_inputs(model, parts, replace(prompt, tokens=prompt.tokens + tokens[:-1]))
        placed = {
            key: ops.place(one) if one.is_floating_point() else one.to(ops.device)
            for key, one in inputs.items()
        }
        ours.append(logits[: len(tokens)])
        theirs.append(half_model(**placed).logits[0, -len(tokens) :])
        exact.append(model(**inputs).logits[0, -len(tokens) :])
    our_error, their_error = (relative_error(torch.cat(one), torch.cat(exact)) for one in (ours, theirs))
    assert 0.5 * their_error < our_error < 1.3 * their_error


def test_the_norm_rounds_as_in_transformers(ops):
    norm = modeling_llama.LlamaRMSNorm(64, 0.1).requires_grad_(False)
    norm.weight.normal_()
    linear = ops.linear(torch.eye(64), None, RmsNorm(norm.weight.clone(), 0.1))
    rows = ops.place(300 * torch.randn(50, 64))  # their squares overflow float16
    differing = linear(rows) != norm.to(ops.device, ops.dtype)(rows)
    assert differing.float().mean() < 0.005  # rounding only once, after the weight, changes far more


def test_the_rotation_rounds_as_in_transformers(ops, monkeypatch):
    seen = []
    monkeypatch.setattr(
        functional, "scaled_dot_product_attention", lambda *given: seen.extend(given) or given[0]
    )
    qkv, angles = ops.place(torch.randn(20, 48)), 7 * torch.rand(20, 8)
    cache = ops.kv_cache(Heads(1, 1, 16), [AttentionLayer()], 1)
    cache.attention([Span(0, 20, [0])], torch.cat([angles.cos(), angles.sin()], dim=1))(0, qkv)
    cosines, sines = (ops.place(part.repeat(1, 2))[None] for part in (angles.cos(), angles.sin()))
    queries, keys, _ = qkv[None, None].chunk(3, dim=3)
    expected = modeling_llama.apply_rotary_pos_emb(queries, keys, cosines, sines)
    assert torch.equal(torch.cat(seen[:2]), torch.cat(expected))


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize(("most_keys", "calls"), [(paged.MAX_GATHERED_KEYS, 2), (1, 5)])
def test_decoding_rows_attend_together_and_as_they_do_alone(ops, monkeypatch, window, most_keys, calls):
    cache = ops.kv_cache(Heads(4, 2, 8), [AttentionLayer(window)], 10)

    def attend(spans, qkv):
        return cache.attention(spans, torch.full((len(qkv), 8), 0.7))(0, ops.place(qkv))

    attend([Span(0, 320, range(10))], torch.full((320, 64), torch.nan))  # what a reused block may hold
    spans = [
        Span(70, 1, [7, 2, 5]),
        Span(0, 1, [9]),
        Span(30, 6, [1, 8]),
        Span(32, 1, [4, 3]),
        Span(5, 1, [6]),
    ]
    for span in spans:
        if span.start:
            attend([Span(0, span.start, span.blocks)], torch.randn(span.start, 64))
    new_rows = [torch.randn(span.length, 64) for span in spans]
    attention, counted = functional.scaled_dot_product_attention, []
    monkeypatch.setattr(paged, "MAX_GATHERED_KEYS", most_keys)
    monkeypatch.setattr(
        functional, "scaled_dot_product_attention", lambda *given: counted.append(1) or attention(*given)
    )
    together = attend(spans, torch.cat(new_rows))
    assert len(counted) == calls
    alone = torch.cat([attend([span], rows) for span, rows in zip(spans, new_rows, strict=True)])
    assert relative_error(together, alone.float().cpu()) < torch.finfo(ops.dtype).eps


@pytest.mark.parametrize(
    ("weights", "stored"),
    [
        (Weights.NF4, None),
        (Weights.EXACT, Codebook.NF4),
        (Weights.EXACT, Codebook.FP4),
        (Weights.INT4, None),
        (Weights.INT8, None),
        (Weights.EXACT, None),
    ],
)
@pytest.mark.parametrize(("count", "inputs"), [(1, 128), (40, 128), (3, 100)])
def test_every_kind_of_weights_takes_an_adapter(ops, weights, stored, count, inputs):
    weight, bias, rows = torch.randn(96, inputs) / 10, torch.randn(96), torch.randn(count, inputs)
    weight = to_four_bits(weight, stored, 64) if stored else weight
    part = LowRankPart(32, torch.randn(4, inputs) / 10, torch.randn(40, 4))
    actual, expected = (
        linear(own.place(rows), None, [RowUpdate(linear.prepare_update([part]), 0, 1)])
        for own in [replace(ops, weights=weights), TorchOps(weights)]
        for linear in [own.linear(weight, bias)]
    )
    assert (actual.dtype, actual.device.type) == (ops.dtype, ops.device.type)
    assert relative_error(actual, expected) < torch.finfo(ops.dtype).eps


@pytest.fixture
def pretend_gpus(monkeypatch):
    def pretend(*capabilities):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index])
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    return pretend


def test_a_gpu_is_preferred_and_keeps_exact_weights(pretend_gpus, monkeypatch):
    monkeypatch.setattr("handrail.engine.ops.triton_problem", lambda gpu: "no gcc" if gpu.index else None)
    pretend_gpus((9, 0), (7, 5))
    first, second = choose_ops(Weights.AUTO), choose_ops(Weights.NF4, "cuda:1")
    assert (first.description, first.weights) == ("triton (cuda:0, bfloat16)", Weights.EXACT)
    assert second.description == "torch (cuda:1, float16; Triton's faster kernels cannot run: no gcc)"
    assert second.weights is Weights.NF4
    assert choose_ops(Weights.AUTO, "cpu").description.startswith("native")
    with pytest.raises(HandrailError, match="the last GPU is cuda:1"):
        choose_ops(Weights.AUTO, "cuda:2")


def test_a_missing_or_misspelt_device_is_refused(pretend_gpus):
    pretend_gpus()
    assert choose_ops(Weights.AUTO).description.startswith("native")
    for name in ("cuda", "cuda:0", "mps"):
        with pytest.raises(HandrailError, match=f"'{name}' is not available") as refusal:
            choose_ops(Weights.AUTO, name)
        assert refusal.value.code is ErrorCode.INVALID  # UNSUPPORTED would start the fallback
    for name in ("gpu", "CUDA", "cuda:", "cuda:-1", "cpu:0", "meta", ""):
        with pytest.raises(HandrailError, match="use auto, cpu, cuda, cuda:N or mps"):
            choose_ops(Weights.AUTO, name)


class OneDevice(torch.overrides.TorchFunctionMode):
    """Refuses to mix devices, as a GPU does."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        given = [*args, *(kwargs or {}).values()]
        given += [one for several in given if isinstance(several, list | tuple) for one in several]
        devices = {one.device for one in given if isinstance(one, torch.Tensor)}
        assert len(devices) <= 1 or function is torch.Tensor.to, function
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("weights", [Weights.EXACT, Weights.INT8, Weights.INT4, Weights.NF4])
def test_no_tensor_is_left_on_the_cpu(weights):
    """torch's "meta" device computes only shapes, and stands in for a GPU."""
    ops = TorchOps(weights, "torch", torch.device("meta"), torch.bfloat16)
    norm = RmsNorm(torch.ones(8), 0.1)
    with OneDevice():
        linear = ops.linear(torch.ones(64, 8), torch.ones(64), norm)
        update = linear.prepare_update([LowRankPart(0, torch.ones(2, 8), torch.ones(64, 2))])
        qkv = linear(ops.place(torch.ones(5, 8)), None, [RowUpdate(update, 0, 2)])
        cache = ops.kv_cache(Heads(4, 2, 8), [AttentionLayer(3, norm, norm)], 3)
        mixed = cache.attention([Span(4, 1, [0]), Span(0, 3, [1]), Span(9, 1, [2])], torch.ones(5, 8))(0, qkv)
    assert (mixed.shape, mixed.dtype, mixed.device.type) == ((5, 32), torch.bfloat16, "meta")
