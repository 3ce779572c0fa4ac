"""Every instruction set that this CPU runs, against the torch ops."""

import sys

import numpy as np
import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.ops import _kernels, choose_ops
from handrail.engine.ops.interface import Activation, Heads, LayerNorm, RmsNorm
from handrail.engine.ops.native import NativeOps
from handrail.engine.ops.packing import CpuTraits, PackedFormat, pack
from handrail.engine.ops.prologues import apply_prologue
from handrail.engine.ops.quantise import quantise, to_int16
from handrail.engine.ops.reference import TorchOps

SHAPES = [(1, 1, 1), (1, 64, 96), (2, 33, 31), (5, 100, 70), (7, 32, 32), (13, 577, 45), (250, 1700, 300)]
SHAPES.insert(-1, (14, 384, 64))  # a whole segment and a half, and whole panels, as an encoder has
PROLOGUES = ["none", "rms", "layer", *(activation.value for activation in Activation)]


@pytest.fixture(params=_kernels.instruction_sets())
def native(request):
    torch.manual_seed(0)
    return lambda weights=Weights.EXACT, threads=2: NativeOps(weights, request.param, threads)


def make_case(rows, inputs, outputs, kind):
    prologue = {
        "none": None,
        "rms": RmsNorm(torch.randn(inputs), 0.1),
        "layer": LayerNorm(torch.randn(inputs), torch.randn(inputs), 0.1),
        **{activation.value: activation for activation in Activation},
    }[kind]
    source = 3 * torch.randn(rows, inputs * (2 if kind.endswith("_gate") else 1)) + 1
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
@pytest.mark.parametrize(("weights", "error"), [(Weights.INT8, 0.012), (Weights.AUTO, 0.0003)])
def test_integer_products_differ_from_exact_ones_only_by_rounding(native, kind, weights, error):
    for rows, inputs, outputs in SHAPES[1:]:
        weight, bias, prologue, source = make_case(rows, inputs, outputs, kind)
        held = native(weights).linear(weight)(torch.eye(inputs)).T  # rounding leaves such rows as they are
        assert (held - weight).norm() < error * weight.norm()
        expected = TorchOps(Weights.EXACT).linear(held, bias, prologue)(source)
        actual = native(weights).linear(weight, bias, prologue)(source)
        given = apply_prologue(prologue, source)
        assert (actual - expected).square().mean().sqrt() < error * given.std()


@pytest.mark.parametrize(("weights", "error"), [(Weights.INT8, 0.04), (Weights.AUTO, 0.001)])
def test_integer_sums_survive_the_most_extreme_groups(native, weights, error):
    signs = [[1], [-1], [1, -1], [1, 1, -1, -1], [1, 0], [1, 1, 0, 0], [0, 0, -1, -1], [1, 0, 0, 0]]
    patterns = [torch.tensor(pattern * (32 // len(pattern))).float() for pattern in signs]
    patterns += [sign * (torch.arange(32) < count).float() for count in range(1, 9) for sign in (1, -1)]
    patterns += list(torch.randn(200, 32).sign()) + list(torch.randn(200, 32) ** 5)
    groups = torch.cat([torch.stack(patterns).repeat(1, 9), torch.eye(288)[::41]])  # more than one segment
    groups /= groups.norm(dim=1, keepdim=True)
    for scale in (1e-12, 1.0, 1e12):
        actual = native(weights).linear(groups)(groups * scale) / scale
        # These are cosines. A sum that saturated or wrapped would be wrong by a large part of 1.
        torch.testing.assert_close(actual, groups @ groups.T, atol=error, rtol=0)


@pytest.mark.parametrize("inputs", [600, 640])
def test_a_massive_activation_does_not_round_other_groups_to_zero(native, inputs):
    weight, _, _, source = make_case(29, inputs, 70, "none")
    weight[:, :32] = weight[:, 288:320] = 0  # so that all of the result comes from the others
    weight[64:] = torch.randn(6, inputs) / inputs**0.5  # but for these outputs
    source[::3, 7], source[::2, 300] = 3e4, -1e4
    linear, expected = native(Weights.INT8).linear(weight), source @ weight.T
    actual = linear(source)
    for own in (slice(64), slice(64, None)):
        assert (actual - expected)[:, own].norm() < 0.02 * expected[:, own].norm()
    assert torch.equal(actual, torch.cat([linear(row[None]) for row in source]))


@pytest.mark.parametrize("weights", [Weights.EXACT, Weights.AUTO, Weights.INT8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_that_is_not_finite_spoils_its_own_output(native, weights, dtype):
    weight, _, _, source = make_case(25, 300, 40, "none")
    weight[0, 5], weight[1, 299], weight[2, 70] = torch.nan, -torch.nan, torch.inf
    result = native(weights).linear(weight.to(dtype))(source)
    assert not result[:, :3].isfinite().any()
    assert result[:, 3:].isfinite().all()


@pytest.mark.skipif("avx512_amd" not in _kernels.instruction_sets(), reason="needs AVX-512 with VNNI")
@pytest.mark.parametrize("weights", [Weights.AUTO, Weights.INT8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_amds_instruction_set_gives_the_same_bits_as_intels(weights, dtype):
    torch.manual_seed(0)
    weight, bias, prologue, source = make_case(150, 600, 5 * 72, "rms")
    results = []
    for name in ("avx512_amd", "avx512_vnni"):
        ops = NativeOps(weights, name, 2)
        qkv = ops.linear(weight.to(dtype), bias, prologue)(source**3)
        results.append(torch.cat([qkv, ops.full_attention(Heads(3, 1, 72), len(qkv))(0, qkv)], dim=1))
    assert torch.equal(*results)


def test_16_bit_integers_keep_a_checkpoints_values():
    torch.manual_seed(0)
    weight = torch.randn(50, 600).bfloat16().float()
    values, scales = to_int16(weight)
    restored = (values * scales.float()[..., None]).flatten(1)[:, :600]
    assert torch.equal(restored[weight.abs() >= 1 / 16], weight[weight.abs() >= 1 / 16])
    assert (restored - weight).abs().max() <= 2**-12


@pytest.mark.parametrize("prologue", Activation)
def test_activations_hold_far_from_zero(native, prologue):
    values = torch.tensor([0.0, 1e-30, 0.3, 9, 17, 79, 81, 89, 200, 1e9])
    source = torch.cat([values, -values])[None]
    if prologue.is_gated:
        source = torch.cat([source, torch.ones_like(source)], dim=1)
    actual = native().linear(torch.eye(20), None, prologue)(source)
    torch.testing.assert_close(actual, apply_prologue(prologue, source), atol=1e-7, rtol=1e-6)


def test_gelu_follows_the_error_function(native):
    source = torch.linspace(-8, 8, 32 * 200).view(-1, 32)
    actual = native().linear(torch.eye(32), None, Activation.GELU)(source)
    expected = apply_prologue(Activation.GELU, source.double()).float()
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize(
    ("weights", "dtype"),
    [
        (Weights.EXACT, torch.float32),
        (Weights.EXACT, torch.bfloat16),
        (Weights.AUTO, torch.bfloat16),
        (Weights.INT8, torch.float32),
    ],
)
def test_a_row_is_the_same_in_any_batch_and_on_any_threads(native, weights, dtype):
    weight, bias, prologue, source = make_case(29, 300, 70, "layer")
    weight = weight.to(dtype)
    source[-1, 5] = torch.nan
    alone = torch.cat([native(weights, 1).linear(weight, bias, prologue)(row[None]) for row in source[:-1]])
    linear = native(weights, 3).linear(weight, bias, prologue)
    for rows in range(1, 30):
        assert torch.equal(linear(source[:rows])[:28], alone[:rows])
    assert linear(source)[-1].isnan().all()


@pytest.mark.parametrize(
    ("weights", "dtype"),
    [(Weights.EXACT, torch.bfloat16), (Weights.AUTO, torch.bfloat16), (Weights.AUTO, torch.float16)],
)
def test_a_row_is_the_same_when_weights_are_unpacked_once_for_many(native, weights, dtype):
    weight, bias, _, source = make_case(601, 600, 40, "none")
    # Peaks of either sign in the places that Winograd's product adds to each other.
    source[::2, 2], source[1::2, 2], weight[::2, 0], weight[1::2, 0] = 1e3, -1e3, 63.75, -63.75
    linear = native(weights, 3).linear(weight.to(dtype), bias)
    assert torch.equal(linear(source), torch.cat([linear(few) for few in source.split(11)]))


@pytest.mark.parametrize(
    ("weights", "narrow", "wide"),
    [
        (Weights.EXACT, PackedFormat.BFLOAT16, PackedFormat.FLOAT32),
        (Weights.AUTO, PackedFormat.SHIFTED, PackedFormat.INT16),
    ],
)
def test_weights_take_fewer_bits_only_when_that_loses_nothing(weights, narrow, wide):
    weight = torch.randn(300, 40).bfloat16().float()
    assert pack(weight, weights, CpuTraits(shifts=True)).format is narrow
    weight[-1, -1] = 1 + 2**-9
    assert pack(weight, weights, CpuTraits(shifts=True)).format is wide


def test_12_bits_hold_every_integer_that_a_bfloat16_becomes(native):
    sizes = torch.arange(2**14).bfloat16().unique()[:-1]
    weight = torch.cat([sizes, -sizes])[:, None] * torch.eye(8, dtype=torch.bfloat16)[:, None]  # each place
    weight = torch.cat([weight.flatten(0, 1), torch.full((16 * len(sizes), 1), 2**13)], dim=1)  # scales of 1
    ops = native(Weights.AUTO)
    ops._cpu = CpuTraits(shifts=True)
    for rows in (torch.eye(9), torch.eye(9).repeat(3, 1)):
        assert torch.equal(ops.linear(weight)(rows).round(), rows @ weight.float().T)


def test_quantised_weights_are_within_half_a_step():
    torch.manual_seed(0)
    weight = torch.randn(50, 70) ** 3
    weight[0] = 0
    matrix = quantise(weight)
    steps = matrix.scales.float().repeat_interleave(32, dim=1)[:, :70]
    assert ((matrix.restore() - weight).abs() <= steps * 0.5001).all()
    assert matrix.values[1:].abs().amax(2).min() >= 44  # 179 / sqrt(16)


def test_buffers_that_do_not_fit_are_refused(native):
    linear = native().linear(torch.ones(8, 4))
    for source, residual in [(torch.ones(2, 5), None), (torch.ones(2, 4), torch.ones(1, 8))]:
        with pytest.raises(ValueError, match="do not fit"):
            linear(source, residual)
    with pytest.raises(ValueError, match="contiguous"):
        linear(torch.ones(4, 2).T)


@pytest.mark.parametrize(("capability", "name"), [("avx2", "avx2"), ("default", "portable"), ("avx512", "")])
def test_torchs_variable_caps_the_instruction_set(monkeypatch, capability, name):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", capability)
    usable = _kernels.instruction_sets()
    expected = NativeOps(Weights.INT8, name if name in usable else usable[0], torch.get_num_threads())
    assert choose_ops(Weights.INT8, "cpu").description == expected.description


def test_without_kernels_torch_computes_and_says_so(monkeypatch):
    assert choose_ops(Weights.AUTO).description.startswith("native")
    monkeypatch.setitem(sys.modules, _kernels.__name__, None)
    ops = choose_ops(Weights.AUTO)
    assert ops.weights is Weights.EXACT
    assert "were not built" in ops.description
    np.testing.assert_array_equal(ops.linear(2 * torch.eye(2))(torch.ones(1, 2)), [[2, 2]])
