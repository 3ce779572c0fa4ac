"""4-bit matrices: how they are made, stacked and multiplied."""

import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.ops import _kernels
from handrail.engine.ops.fitting import fit_four_bits
from handrail.engine.ops.interface import Activation, RmsNorm, Role
from handrail.engine.ops.matrices import Codebook, FourBitMatrix, as_floats, stack_matrices
from handrail.engine.ops.native import NativeOps
from handrail.engine.ops.packing import CpuTraits, pack
from handrail.engine.ops.quantise import to_four_bits
from handrail.engine.ops.reference import TorchOps

SHAPES = [(1, 64, 96), (2, 33, 31), (3, 100, 70), (7, 32, 32), (13, 577, 45), (250, 1700, 300)]
FOUR_BITS = [Weights.INT4, Weights.NF4]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=_kernels.instruction_sets())
def native(request):
    return lambda weights, threads=2: NativeOps(weights, request.param, threads)


def make_coded(code, outputs, inputs, block_size=64):
    blocks = -(-inputs // block_size)
    codes = torch.randint(256, (outputs, blocks * block_size // 2), dtype=torch.uint8)
    scales = torch.randn(outputs, blocks) / code.levels.abs().max() / inputs**0.5
    return FourBitMatrix(code, codes, scales, inputs)


def relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("code", Codebook)
def test_a_stored_matrix_is_multiplied_without_rounding(native, code):
    for rows, inputs, outputs in SHAPES:
        matrix, bias = make_coded(code, outputs, inputs), torch.randn(outputs)
        source, residual = torch.randn(rows, 2 * inputs), torch.randn(rows, outputs)
        expected = TorchOps(Weights.EXACT).linear(matrix.restore(), bias, Activation.SILU_GATE)(
            source, residual
        )
        for ops in (native(Weights.EXACT), TorchOps(Weights.EXACT)):
            actual = ops.linear(matrix, bias, Activation.SILU_GATE)(source, residual)
            torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("weights", FOUR_BITS)
def test_products_differ_from_torch_far_less_than_from_exact_weights(native, weights):
    for rows, inputs, outputs in SHAPES:
        layer = torch.randn(outputs, inputs), torch.randn(outputs), RmsNorm(torch.randn(inputs), 0.1)
        source = 3 * torch.randn(rows, inputs) + 1
        actual = native(weights).linear(*layer)(source)
        assert relative_error(actual, TorchOps(weights).linear(*layer)(source)) < 0.015
        assert 0.04 < relative_error(actual, TorchOps(Weights.EXACT).linear(*layer)(source)) < 0.12


@pytest.mark.parametrize("weights", FOUR_BITS)
def test_sums_survive_the_most_extreme_groups(native, weights):
    signs = [[1], [-1], [1, -1], [1, 1, -1, -1], [1, 0], [1, 0, 1, 0, 0, 0, 0, 0], [1, 0, 1] + [0] * 29]
    patterns = [torch.tensor(pattern * (32 // len(pattern))).float() for pattern in signs]
    source = torch.stack(patterns + list(torch.randn(100, 32).sign()) + list(torch.randn(100, 32) ** 5))
    extremes = torch.tensor([[0x00], [0xFF], [0x0F], [0xF0]], dtype=torch.uint8).expand(4, 16)
    codes = torch.cat([extremes, extremes[torch.randint(4, (60, 16)), 0]])
    matrix = FourBitMatrix(Codebook(weights.value), codes, torch.ones(64, 1), 32)
    lengths = source.norm(dim=1, keepdim=True) * matrix.restore().norm(dim=1)
    actual = native(weights).linear(matrix)(source)
    # These are cosines. A sum that saturated or wrapped would be wrong by a large part of 1.
    torch.testing.assert_close(actual / lengths, source @ matrix.restore().T / lengths, atol=0.02, rtol=0)


@pytest.mark.parametrize("weights", [*FOUR_BITS, Weights.EXACT])
def test_a_row_is_the_same_in_any_batch_and_on_any_threads(native, weights):
    layer = make_coded(Codebook.FP4, 70, 200), torch.randn(70), RmsNorm(torch.randn(200), 0.1)
    source = torch.randn(29, 200)
    source[-1] = torch.nan
    single, linear = native(weights, 1).linear(*layer), native(weights, 3).linear(*layer)
    alone = torch.cat([single(row[None]) for row in source[:-1]])
    for rows in range(1, 30):
        assert torch.equal(linear(source[:rows])[:28], alone[:rows])
    assert linear(source)[-1].isnan().all()


@pytest.mark.parametrize(("storage", "bits"), [(Weights.INT4, 4.5), (Weights.NF4, 4.5), (Weights.EXACT, 5)])
def test_a_packed_weight_takes_four_bits_and_its_share_of_a_scale(storage, bits):
    assert 8 * pack(make_coded(Codebook.NF4, 320, 128), storage, CpuTraits()).data.numel() == bits * 320 * 128


@pytest.mark.parametrize("weights", FOUR_BITS)
@pytest.mark.parametrize("role", [Role.OUTPUT, Role.VISION])
def test_only_the_decoder_goes_below_eight_bits(native, weights, role):
    weight, source = torch.randn(40, 70), torch.randn(3, 70)
    for make_ops in (native, TorchOps):
        expected = make_ops(Weights.INT8).linear(weight)(source)
        assert torch.equal(make_ops(weights).linear(weight, role=role)(source), expected)


@pytest.mark.parametrize("weights", [Weights.INT8, *FOUR_BITS])
def test_a_stored_matrix_of_another_kind_is_quantised_again(native, weights):
    matrix, source = make_coded(Codebook.FP4, 300, 70), torch.randn(3, 70)
    for ops in (native(weights), TorchOps(weights)):
        assert torch.equal(ops.linear(matrix)(source), ops.linear(matrix.restore())(source))


@pytest.mark.parametrize("role", Role)
def test_a_stored_matrix_of_the_same_kind_keeps_its_codes(role):
    matrix = make_coded(Codebook.NF4, 40, 70)
    assert torch.equal(TorchOps(Weights.NF4).linear(matrix, role=role)(torch.eye(70)).T, matrix.restore())


@pytest.mark.parametrize("code", [Codebook.INT4, Codebook.NF4])
def test_quantising_beats_the_nearest_level_under_each_blocks_peak(code):
    weight = torch.randn(64, 256) * torch.logspace(-15, 15, 64)[:, None]
    original, blocks = weight.clone(), weight.view(64, -1, 32, 1)
    choices = blocks.abs().amax(2, keepdim=True) * code.levels / code.levels.max()
    plain = (blocks - choices).abs().amin(3).flatten(1).norm(dim=1)
    assert ((to_four_bits(weight, code, 32).restore() - weight).norm(dim=1) < 1.05 * plain).all()
    assert ((to_four_bits(weight, code, 32).restore() - weight).norm(dim=1) / plain).mean() < 0.98
    assert torch.equal(weight, original)


@pytest.mark.parametrize("code", [Codebook.INT4, Codebook.NF4])
def test_zeros_stay_zero_and_a_nan_spoils_only_its_block(code):
    weight = torch.zeros(2, 64)
    weight[1, 0] = torch.nan
    restored = to_four_bits(weight, code, 32).restore()
    assert restored[1, 0].isnan()
    assert not restored[0].any()
    assert not restored[1, 32:].any()


@pytest.mark.parametrize("weights", [Weights.INT8, *FOUR_BITS])
def test_torch_gives_the_same_in_pieces(monkeypatch, weights):
    weight, bias, source = torch.randn(50, 70), torch.randn(50), torch.randn(3, 70)
    whole = TorchOps(weights).linear(weight, bias)(source)
    monkeypatch.setattr("handrail.engine.ops.quantise.PIECE_WEIGHTS", 500)
    torch.testing.assert_close(TorchOps(weights).linear(weight, bias)(source), whole)


@pytest.mark.parametrize("code", [Codebook.INT4, Codebook.NF4])
@pytest.mark.parametrize("inputs", [33, 64, 801])
def test_fitting_cuts_the_error_on_other_rows_of_the_same_kind(monkeypatch, code, inputs):
    monkeypatch.setattr("handrail.engine.ops.fitting._WEIGHTS_AT_ONCE", 25 * inputs)
    weight = torch.randn(40, inputs) * torch.logspace(-12, 12, 40)[:, None]
    rows = (torch.randn(900, 4) @ torch.randn(4, inputs) + torch.randn(900, inputs) / 4) * torch.rand(inputs)
    original, fitted = weight.clone(), fit_four_bits(weight, rows[:600], code)
    errors = [
        (rows[600:] @ (one.restore() - weight).T).norm(dim=0)
        for one in (fitted, to_four_bits(weight, code, 32))
    ]
    assert (errors[0] / errors[1]).mean() < 0.7
    assert torch.equal(fitted.scales, fitted.scales.bfloat16().float())
    assert torch.equal(weight, original)


@pytest.mark.parametrize("code", [Codebook.INT4, Codebook.NF4])
def test_fitting_keeps_zeros_and_the_weights_of_inputs_that_the_sample_never_uses(code):
    weight, rows = torch.randn(20, 96), torch.zeros(1, 96)
    weight[0], weight[1, 0], rows[0, 40] = 0, torch.nan, 1e4
    restored = fit_four_bits(weight, rows, code).restore()
    assert not restored[0].any()
    assert restored[1, 0].isnan()
    assert relative_error(restored[2:], weight[2:]) < 0.11


def test_stacking_changes_no_value():
    nf4, wider, fp4 = (
        make_coded(Codebook.NF4, 5, 128),
        make_coded(Codebook.NF4, 3, 128, 128),
        make_coded(Codebook.FP4, 2, 128),
    )
    plain = torch.randn(4, 128).bfloat16()
    for matrices, kind in [
        ([nf4, wider, nf4], FourBitMatrix),
        ([fp4], FourBitMatrix),
        ([nf4, fp4], torch.Tensor),
        ([plain, nf4], torch.Tensor),
    ]:
        stacked = stack_matrices(matrices)
        assert isinstance(stacked, kind)
        assert stacked.shape == (sum(matrix.shape[0] for matrix in matrices), 128)
        assert torch.equal(as_floats(stacked), torch.cat([as_floats(matrix).float() for matrix in matrices]))
