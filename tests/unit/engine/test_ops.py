"""Every instruction set that this CPU runs, against the torch ops."""

import sys

import numpy as np
import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.blocks import Span, blocks_for
from handrail.engine.ops import _kernels, choose_ops
from handrail.engine.ops.interface import Activation, AttentionLayer, Heads, LayerNorm, RmsNorm
from handrail.engine.ops.native import NativeOps
from handrail.engine.ops.packing import Format, pack
from handrail.engine.ops.quantise import quantise
from handrail.engine.ops.reference import TorchOps, apply_prologue

SHAPES = [(1, 1, 1), (1, 64, 96), (2, 33, 31), (5, 100, 70), (7, 32, 32), (13, 577, 45), (250, 1700, 300)]
PROLOGUES = ["none", "rms", "layer", "gelu", "silu"]
HEADS = [Heads(9, 3, 64), Heads(2, 2, 6), Heads(14, 1, 72), Heads(4, 2, 256)]


@pytest.fixture(params=_kernels.instruction_sets())
def native(request):
    torch.manual_seed(0)
    return lambda weights=Weights.EXACT, threads=2: NativeOps(weights, request.param, threads)


def make_case(rows, inputs, outputs, kind):
    prologue = {
        "none": None,
        "rms": RmsNorm(torch.randn(inputs), 0.1),
        "layer": LayerNorm(torch.randn(inputs), torch.randn(inputs), 0.1),
        "gelu": Activation.GELU_TANH,
        "silu": Activation.SILU_GATE,
    }[kind]
    source = 3 * torch.randn(rows, inputs * (2 if kind == "silu" else 1)) + 1
    return torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs), prologue, source


@pytest.mark.parametrize("kind", PROLOGUES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_exact_products_match_torch(native, kind, dtype):
    for rows, inputs, outputs in SHAPES:
        weight, bias, prologue, source = make_case(rows, inputs, outputs, kind)
        residual = torch.randn(rows, outputs)
        expected = TorchOps(Weights.EXACT).linear(weight.to(dtype), bias, prologue)(source, residual)
        actual = native().linear(weight.to(dtype), bias, prologue)(source, residual)
        torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", PROLOGUES)
def test_int8_products_differ_from_torch_only_by_the_rounding_of_their_inputs(native, kind):
    for rows, inputs, outputs in SHAPES[1:]:
        weight, bias, prologue, source = make_case(rows, inputs, outputs, kind)
        expected = TorchOps(Weights.INT8).linear(weight, bias, prologue)(source)
        actual = native(Weights.INT8).linear(weight, bias, prologue)(source)
        assert (actual - expected).norm() < 0.012 * apply_prologue(prologue, source).std() * (
            rows * outputs
        ) ** 0.5


def test_int8_sums_survive_the_most_extreme_groups(native):
    signs = [[1], [-1], [1, -1], [1, 1, -1, -1], [1, 0], [1, 1, 0, 0], [0, 0, -1, -1], [1, 0, 0, 0]]
    patterns = [torch.tensor(pattern * (32 // len(pattern))).float() for pattern in signs]
    patterns += [sign * (torch.arange(32) < count).float() for count in range(1, 9) for sign in (1, -1)]
    patterns += list(torch.randn(200, 32).sign()) + list(torch.randn(200, 32) ** 5)
    groups = torch.stack(patterns).repeat(1, 3)
    groups /= groups.norm(dim=1, keepdim=True)
    for scale in (1e-12, 1.0, 1e12):
        actual = native(Weights.INT8).linear(groups)(groups * scale) / scale
        # These are cosines. A sum that saturated or wrapped would be wrong by a large part of 1.
        torch.testing.assert_close(actual, groups @ groups.T, atol=0.04, rtol=0)


@pytest.mark.parametrize("kind", ["gelu", "silu"])
def test_activations_hold_far_from_zero(native, kind):
    values = torch.tensor([0.0, 1e-30, 0.3, 9, 17, 79, 81, 89, 200, 1e9])
    source = torch.cat([values, -values])[None]
    prologue = Activation.GELU_TANH if kind == "gelu" else Activation.SILU_GATE
    source = source if kind == "gelu" else torch.cat([source, torch.ones_like(source)], dim=1)
    actual = native().linear(torch.eye(20), None, prologue)(source)
    torch.testing.assert_close(actual, apply_prologue(prologue, source), atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("layout", Format)
def test_a_row_is_the_same_in_any_batch_and_on_any_threads(native, layout):
    weight, bias, prologue, source = make_case(29, 200, 70, "layer")
    weight = weight.bfloat16() if layout is Format.BFLOAT16 else weight
    weights = Weights.INT8 if layout is Format.INT8 else Weights.EXACT
    source[-1] = torch.nan
    alone = torch.cat([native(weights, 1).linear(weight, bias, prologue)(row[None]) for row in source[:-1]])
    linear = native(weights, 3).linear(weight, bias, prologue)
    for rows in range(1, 30):
        assert torch.equal(linear(source[:rows])[:28], alone[:rows])
    assert linear(source)[-1].isnan().all()


def test_exact_weights_take_16_bits_only_when_that_loses_nothing():
    weight = torch.randn(300, 40).bfloat16().float()
    assert pack(weight, Weights.EXACT).format is Format.BFLOAT16
    weight[-1, -1] = 1 + 2**-20
    assert pack(weight, Weights.EXACT).format is Format.FLOAT32


def test_quantised_weights_are_within_half_a_step():
    torch.manual_seed(0)
    weight = torch.randn(50, 70) ** 3
    weight[0] = 0
    matrix = quantise(weight)
    steps = matrix.scales.float().repeat_interleave(32, dim=1)[:, :70]
    assert ((matrix.restore(70) - weight).abs() <= steps * 0.5001).all()
    assert matrix.values[1:].abs().amax(2).min() >= 44  # 179 / sqrt(16)


def run_attention(ops, heads, sequences, steps, poison=False):
    """sequences: (qkv, rotary) pairs. steps: how many tokens each sequence takes, step by step."""
    counts = [blocks_for(len(qkv)) for qkv, _ in sequences]
    tables = [table.tolist() for table in torch.randperm(sum(counts)).split(counts)]
    cache = ops.kv_cache(heads, [AttentionLayer()] * 2, sum(counts))
    if poison:
        rows = 32 * sum(counts)
        attend = cache.attention([Span(0, rows, range(sum(counts)))], torch.ones(rows, heads.size))
        attend(1, torch.full((rows, sequences[0][0].shape[1]), torch.nan))
    results = [[] for _ in sequences]
    for lengths in steps:
        spans = {
            index: Span(sum(map(len, results[index])), length, tables[index])
            for index, length in enumerate(lengths)
            if length
        }
        qkv, rotary = (
            torch.cat([sequences[index][part][span.start : span.end] for index, span in spans.items()])
            for part in (0, 1)
        )
        mixed = cache.attention(list(spans.values()), rotary)(1, qkv)
        for index, rows in zip(spans, mixed.split([span.length for span in spans.values()]), strict=True):
            results[index].append(rows)
    return [torch.cat(parts) for parts in results]


def make_sequence(heads, length):
    angles = torch.rand(length, heads.size // 2) * 7
    qkv = 2 * torch.randn(length, (heads.query_count + 2 * heads.kv_count) * heads.size)
    return qkv, torch.cat([angles.cos(), angles.sin()], dim=1)


@pytest.mark.parametrize("heads", HEADS)
def test_paged_attention_matches_torch_however_it_is_cut_up(native, heads):
    sequences = [make_sequence(heads, length) for length in (530, 1, 40)]
    pieces = [(250, 0, 31), (7, 1, 1), (1, 0, 1), (271, 0, 7), (1, 0, 0)]
    expected = run_attention(TorchOps(Weights.EXACT), heads, sequences, pieces)
    in_pieces = run_attention(native(), heads, sequences, pieces, poison=True)
    for sequence, actual, wanted in zip(sequences, in_pieces, expected, strict=True):
        torch.testing.assert_close(actual, wanted, atol=5e-5, rtol=1e-5)
        assert torch.equal(actual, *run_attention(native(threads=1), heads, [sequence], [[len(actual)]]))


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("length", [1, 33, 300])
def test_attention_to_all_rows_matches_torch(native, heads, length):
    qkv, _ = make_sequence(heads, length)
    expected = TorchOps(Weights.EXACT).attend_all(heads, qkv)
    torch.testing.assert_close(native().attend_all(heads, qkv), expected, atol=5e-5, rtol=1e-5)


def test_huge_scores_pick_one_value(native):
    heads = Heads(1, 1, 8)
    qkv = make_sequence(heads, 600)[0] * torch.tensor([1e4] * 16 + [1] * 8)
    best = (qkv[:, :8] @ qkv[:, 8:16].T).argmax(1)
    torch.testing.assert_close(native().attend_all(heads, qkv), qkv[best, 16:])


def test_buffers_that_do_not_fit_are_refused(native):
    linear = native().linear(torch.ones(8, 4))
    for source, residual in [(torch.ones(2, 5), None), (torch.ones(2, 4), torch.ones(1, 8))]:
        with pytest.raises(ValueError, match="do not fit"):
            linear(source, residual)
    with pytest.raises(ValueError, match="contiguous"):
        linear(torch.ones(4, 2).T)
    cache = native().kv_cache(Heads(1, 1, 2), [AttentionLayer()], 2)
    for span in [Span(0, 3, [2]), Span(0, 3, [-1]), Span(30, 3, [0]), Span(0, 4, [0]), Span(-1, 3, [0])]:
        with pytest.raises(ValueError, match="do not fit"):
            cache.attention([span], torch.ones(3, 2))(0, torch.ones(3, 6))


def test_without_kernels_torch_computes_and_says_so(monkeypatch):
    assert choose_ops(Weights.AUTO).description.startswith("native")
    monkeypatch.setitem(sys.modules, _kernels.__name__, None)
    ops = choose_ops(Weights.AUTO)
    assert ops.weights is Weights.EXACT
    assert "were not built" in ops.description
    np.testing.assert_array_equal(ops.linear(2 * torch.eye(2))(torch.ones(1, 2)), [[2, 2]])
