"""Triton's products with int8 and 4-bit matrices, against torch's."""

import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.ops import quantise
from handrail.engine.ops.cuda import quantised
from handrail.engine.ops.cuda.quantised import pack_product
from handrail.engine.ops.matrices import Codebook, FourBitMatrix
from handrail.engine.ops.reference import TorchOps

MANY_ROWS = 300  # for which the matrix is restored


def saved_matrix(code, outputs, inputs, block_size):
    """As bitsandbytes makes one: its scales use all of float32's digits."""
    blocks = -(-inputs // block_size)
    codes = torch.randint(256, (outputs, blocks * block_size // 2), dtype=torch.uint8)
    return FourBitMatrix(code, codes, torch.rand(outputs, blocks) + 0.1, inputs)


def values_of(weight, storage, device):
    linear = TorchOps(storage, device=device).linear(weight)
    return linear(torch.eye(weight.shape[1], device=device)).T


def multiply(product, rows, outputs, added=None):
    out = rows.new_full((len(rows), outputs), torch.nan)
    product(rows, out, added)
    return out


def assert_near(actual, expected):
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < max(torch.finfo(actual.dtype).eps, 1e-5)  # tf32 would lose 4e-4


@pytest.mark.parametrize(
    ("storage", "saved"),
    [
        (Weights.INT8, None),
        (Weights.INT4, None),
        (Weights.NF4, None),
        (Weights.EXACT, (Codebook.NF4, 64)),
        (Weights.EXACT, (Codebook.FP4, 96)),
        (Weights.NF4, (Codebook.NF4, 1024)),
        (Weights.INT8, (Codebook.FP4, 64)),
    ],
    ids=["int8", "int4", "nf4", "saved-nf4", "saved-fp4", "long-blocks", "fp4-to-int8"],
)
def test_each_weight_has_the_value_that_it_has_in_torch(device, dtype, monkeypatch, storage, saved):
    monkeypatch.setattr(quantise, "PIECE_WEIGHTS", 5000)
    weight = saved_matrix(saved[0], 37, 301, saved[1]) if saved else torch.randn(37, 301)
    product, expected = pack_product(weight, storage, device), values_of(weight, storage, device).T
    picks, limits = torch.eye(301, device=device, dtype=dtype), torch.finfo(dtype)
    for chosen in (slice(None), slice(None, None, 43)):
        actual = multiply(product, picks[chosen].contiguous(), 37)
        # A level, its scale and their product may each be rounded.
        torch.testing.assert_close(actual.float(), expected[chosen], rtol=1.5 * limits.eps, atol=1e-7)


@pytest.mark.parametrize("storage", [Weights.INT8, Weights.NF4])
@pytest.mark.parametrize("count", [1, 9, 17, 70, MANY_ROWS])
def test_any_number_of_rows_is_multiplied(device, dtype, monkeypatch, storage, count):
    monkeypatch.setattr(quantised, "MAX_RESTORED_WEIGHTS", 1)
    outputs, inputs = (272, 160) if device.type == "cpu" else (1040, 4608)
    weight, rows = torch.randn(outputs, inputs), torch.randn(count, inputs).to(device, dtype)
    bias, product = torch.randn(outputs).to(rows), pack_product(weight, storage, device)
    actual = multiply(product, rows, outputs, bias)
    assert_near(actual, rows.float() @ values_of(weight, storage, device).T + bias)
    assert device.type == "cpu" or torch.equal(actual, multiply(product, rows, outputs, bias))


@pytest.mark.parametrize(
    ("count", "inputs"), [(3, 32), (3, 600), (MANY_ROWS, 32)], ids=["whole", "parts", "many"]
)
def test_a_residual_is_added_in_place_within_some_columns(device, dtype, count, inputs):
    weight, rows = torch.randn(32, inputs), torch.randn(count, inputs).to(device, dtype)
    before = torch.randn(count, 64).to(rows)
    after = before.clone()
    pack_product(weight, Weights.NF4, device)(rows, after[:, 16:48], after[:, 16:48])
    assert_near(after[:, 16:48], rows.float() @ values_of(weight, Weights.NF4, device).T + before[:, 16:48])
    after[:, 16:48] = before[:, 16:48]
    assert torch.equal(after, before)


def test_tiny_int8_scales_do_not_underflow_float16(device):
    weight, rows = torch.randn(32, 32) / 3000, 100 * torch.randn(3, 32).to(device, torch.float16)
    actual = multiply(pack_product(weight, Weights.INT8, device), rows, 32)
    assert_near(actual, rows.float() @ values_of(weight, Weights.INT8, device).T)


def test_a_live_models_codes_are_not_copied(device):
    weight, rows = saved_matrix(Codebook.NF4, 32, 64, 64).to(device), torch.randn(3, 64, device=device)
    product = pack_product(weight, Weights.EXACT, device)
    weight.codes.bitwise_not_()
    assert_near(multiply(product, rows, 32), rows @ weight.restore().T)
