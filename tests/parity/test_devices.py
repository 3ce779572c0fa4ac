"""The code that runs on a GPU. Each test of it runs on the CPU too, in the same half types."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss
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

MODELS = {
    "mistral": (lambda: tiny_decoder("mistral", sliding_window=9), []),
    "qwen3": (lambda: tiny_decoder("qwen3"), []),
    "smolvlm": (tiny_smolvlm, [(2, (32, 32))]),
    "llava_next": (tiny_llava_next, [(3, (30, 60))]),
}


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def dtype(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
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
        functional, "scaled_dot_product_attention", lambda *given, **_: seen.extend(given) or given[0]
    )
    qkv, angles = ops.place(torch.randn(20, 48)), 7 * torch.rand(20, 8)
    cache = ops.kv_cache(Heads(1, 1, 16), [AttentionLayer()], 1)
    cache.attention([Span(0, 20, [0])], torch.cat([angles.cos(), angles.sin()], dim=1))(0, qkv)
    cosines, sines = (ops.place(part.repeat(1, 2))[None] for part in (angles.cos(), angles.sin()))
    queries, keys, _ = qkv[None, None].chunk(3, dim=3)
    expected = modeling_llama.apply_rotary_pos_emb(queries, keys, cosines, sines)
    assert torch.equal(torch.cat(seen[:2]), torch.cat(expected))


HEADS = Heads(4, 2, 16)
# The first two share a prefix. Decoding rows lie at both ends of a block, on both sides of prompts' chunks.
SPANS = [
    Span(70, 1, [7, 2, 5]),
    Span(63, 1, [7, 0]),
    Span(0, 1, [9]),
    Span(60, 6, [1, 8, 11]),
    Span(0, 25, [10]),
    Span(32, 1, [4, 3, 6]),
]


def attend(cache, spans, qkv):
    unturned = torch.tensor([1.0] * 8 + [0.0] * 8).expand(len(qkv), -1)
    return cache.attention(spans, unturned)(0, qkv)


def fill_cache(ops, layer, key_bias=0.0):
    """Returns the cache with all before SPANS in it, and each sequence's rows up to its span's end."""
    cache = ops.kv_cache(HEADS, [layer], 12)
    stale = ops.place(torch.full((32, 128), torch.nan))  # what a reused block may hold
    attend(cache, [Span(0, 32, [block]) for block in range(12)], stale.repeat(12, 1))
    by_block = torch.randn(12, 32, 128)
    by_block[:, :, 64:96] += key_bias * torch.randn(32)
    sequences = [ops.place(by_block[span.blocks].flatten(0, 1)[: span.end]) for span in SPANS]
    for span, rows in zip(SPANS, sequences, strict=True):
        if span.start:
            attend(cache, [Span(0, span.start, span.blocks)], rows[: span.start])
    return cache, sequences


def eager_attention(layer, qkv):
    queries, keys, values = qkv.float().cpu().view(1, -1, 8, 16).transpose(1, 2).split([4, 2, 2], dim=1)
    ages = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    mask = torch.where((ages >= 0) & (ages < (layer.window or len(qkv))), 0.0, -torch.inf)[None, None]
    module = SimpleNamespace(num_key_value_groups=2, training=False, sinks=layer.sinks)
    model = modeling_gemma2 if layer.sinks is None else modeling_gpt_oss
    mixed, _ = model.eager_attention_forward(
        module, queries, keys, values, mask, scaling=0.25, softcap=layer.soft_cap
    )
    return mixed[0].flatten(1)


def attention_errors(ops, layer, key_bias=0.0):
    """Each row's, in units of the type's precision."""
    cache, sequences = fill_cache(ops, layer, key_bias)
    pairs = list(zip(SPANS, sequences, strict=True))
    actual = attend(cache, SPANS, torch.cat([rows[span.start :] for span, rows in pairs]))
    expected = torch.cat([eager_attention(layer, rows)[span.start :] for span, rows in pairs])
    return (actual.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1) / torch.finfo(ops.dtype).eps


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize(
    "options",
    [{}, {"soft_cap": 1.5}, {"sinks": torch.tensor([-200, 1.0, 4.0, 200])}],
    ids=["plain", "gemma2", "gpt_oss"],
)
@pytest.mark.parametrize("most_visits", [paged.MAX_VISITS, 3])
def test_a_mixed_step_attends_as_in_transformers(ops, monkeypatch, window, options, most_visits):
    monkeypatch.setattr(paged, "MAX_VISITS", most_visits)
    assert attention_errors(ops, AttentionLayer(window, **options)).max() < 1.5


def test_a_large_bias_of_the_keys_costs_no_precision(ops):
    """Qwen2's first layers have one. It adds the same to all of a row's scores."""
    assert attention_errors(ops, AttentionLayer(), key_bias=50).max() < 1.5


def test_decoding_copies_no_keys_and_a_first_chunk_needs_no_mask(monkeypatch):
    attention, masks = functional.scaled_dot_product_attention, []
    monkeypatch.setattr(
        functional,
        "scaled_dot_product_attention",
        lambda *given, **named: masks.append(given[3]) or attention(*given, **named),
    )
    cache = TorchOps(Weights.EXACT).kv_cache(HEADS, [AttentionLayer()], 65)
    attend(cache, [Span(0, 2048, range(64))], torch.randn(2048, 128))
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        attend(cache, [Span(2048, 1, range(65))], torch.randn(1, 128))
    assert masks == [None]
    key_bytes = 2048 * HEADS.kv_count * HEADS.size * 4
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < key_bytes / 2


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
