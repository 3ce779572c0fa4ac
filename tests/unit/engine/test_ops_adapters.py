"""Low-rank updates inside the kernels' matrix product."""

from dataclasses import replace

import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.ops import _kernels
from handrail.engine.ops.interface import LayerNorm, LowRankPart, RmsNorm, RowUpdate
from handrail.engine.ops.matrices import Codebook, as_floats
from handrail.engine.ops.native import NativeOps
from handrail.engine.ops.prologues import apply_prologue
from handrail.engine.ops.quantise import to_four_bits
from handrail.engine.ops.reference import TorchOps

INPUTS, OUTPUTS = 75, 150
# For each adapter, the first output, the number of outputs and the rank of each part.
ADAPTERS = [[(0, 150, 16)], [(0, 40, 3), (40, 10, 20), (70, 80, 1)], [(96, 32, 40)], []]
RUNS = [(0, 0, 1), (1, 1, 3), (2, 4, 19), (0, 19, 21), (3, 21, 22), (1, 25, 30)]  # adapter, first row, end
STORAGE = [
    (Weights.EXACT, torch.float32),
    (Weights.EXACT, torch.bfloat16),
    (Weights.AUTO, torch.bfloat16),
    (Weights.INT8, torch.float32),
    (Weights.INT4, torch.float32),
    (Weights.NF4, torch.float32),
    (Weights.EXACT, Codebook.FP4),
]


@pytest.fixture(params=_kernels.instruction_sets())
def native(request):
    torch.manual_seed(0)
    return lambda weights=Weights.EXACT, threads=2: NativeOps(weights, request.param, threads)


def make_layer(dtype):
    weight = torch.randn(OUTPUTS, INPUTS) / INPUTS**0.5
    weight = to_four_bits(weight, dtype, 64) if isinstance(dtype, Codebook) else weight.to(dtype)
    return weight, torch.randn(OUTPUTS), RmsNorm(torch.randn(INPUTS), 0.1)


def make_adapters(*, whole=False):
    """With `whole`, some also scale and shift the outputs, and some have their own norm."""
    return [
        (
            [
                LowRankPart(first, torch.randn(rank, INPUTS) / 8, torch.randn(count, rank) / 4)
                for first, count, rank in parts
            ],
            torch.randn(2, OUTPUTS) if whole and index % 2 else None,
            RmsNorm(torch.randn(INPUTS), 0.1) if whole and index >= 2 else None,
        )
        for index, parts in enumerate(ADAPTERS)
    ]


def make_updates(linear, adapters):
    prepared = [linear.prepare_update(*adapter) for adapter in adapters]
    return [RowUpdate(prepared[adapter], first, end) for adapter, first, end in RUNS]


def in_bfloat16(adapters):
    def rounded(part):
        return replace(part, down=part.down.bfloat16().float(), up=part.up.bfloat16().float())

    return [([*map(rounded, parts)], *rest) for parts, *rest in adapters]


@pytest.mark.parametrize("was_bfloat16", [False, True])
@pytest.mark.parametrize(("weights", "dtype"), STORAGE)
def test_updates_add_what_torch_adds_and_are_rounded_only_with_the_weights(
    native, weights, dtype, was_bfloat16
):
    layer, adapters = make_layer(dtype), in_bfloat16(make_adapters()) if was_bfloat16 else make_adapters()
    held = adapters if weights in (Weights.EXACT, Weights.AUTO) else in_bfloat16(adapters)
    rows, residual = torch.randn(31, INPUTS), torch.randn(31, OUTPUTS)
    actual, expected = (
        linear(rows, residual, make_updates(linear, own)) - linear(rows, residual)
        for linear, own in (
            (native(weights).linear(*layer), adapters),
            (TorchOps(Weights.EXACT).linear(*layer), held),
        )
    )
    assert expected[4].abs().max() > 1
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, Codebook.FP4])
def test_an_update_scales_and_shifts_outputs_and_has_its_own_norm(native, dtype):
    (weight, bias, norm), adapters = make_layer(dtype), make_adapters(whole=True)
    rows, residual = torch.randn(131, INPUTS), torch.randn(131, OUTPUTS)
    expected = apply_prologue(norm, rows) @ as_floats(weight).float().T
    for adapter, first, end in RUNS:
        parts, affine, own_norm = adapters[adapter]
        normed = apply_prologue(own_norm or norm, rows[first:end])
        product = normed @ as_floats(weight).float().T
        expected[first:end] = product if affine is None else product * affine[0] + affine[1]
        for part in parts:
            expected[first:end, part.first_output :][:, : len(part.up)] += normed @ part.down.T @ part.up.T
    for ops in (native(), TorchOps(Weights.EXACT)):
        linear = ops.linear(weight, bias, norm)
        actual = linear(rows, residual, make_updates(linear, adapters))
        torch.testing.assert_close(actual, expected + bias + residual, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(("weights", "dtype"), STORAGE)
def test_an_updated_row_is_the_same_alone_and_among_others(native, weights, dtype):
    layer, adapters, rows = make_layer(dtype), make_adapters(whole=True), torch.randn(31, INPUTS)
    linear, single = native(weights, 3).linear(*layer), native(weights, 1).linear(*layer)
    updates = make_updates(linear, adapters)
    for at, row in enumerate(linear(rows, None, updates[::-1])):
        own = [RowUpdate(one.low_rank, 0, 1) for one in updates if one.first_row <= at < one.end_row]
        assert torch.equal(row, single(rows[at : at + 1], None, own)[0])


def test_updates_that_do_not_fit_are_refused(native):
    linear = native().linear(torch.ones(8, 4))
    good = linear.prepare_update([LowRankPart(0, torch.ones(2, 4), torch.ones(8, 2))])
    too_wide = linear.prepare_update([LowRankPart(30, torch.ones(2, 4), torch.ones(8, 2))])
    too_thin = linear.prepare_update([LowRankPart(0, torch.ones(2, 4), torch.ones(8, 1))])
    foreign = (
        native().linear(torch.ones(8, 5)).prepare_update([LowRankPart(0, torch.ones(2, 5), torch.ones(8, 2))])
    )
    short = linear.prepare_update([], torch.ones(2, 7))
    normed = linear.prepare_update([], None, LayerNorm(torch.ones(4), torch.ones(4), 0.1))
    for updates in [
        [RowUpdate(good, 0, 4)],
        [RowUpdate(good, -1, 1)],
        [RowUpdate(good, 2, 1)],
        [RowUpdate(good, 0, 2), RowUpdate(good, 1, 3)],
        *([RowUpdate(bad, 0, 1)] for bad in (too_wide, too_thin, foreign, short, normed)),
    ]:
        with pytest.raises(ValueError, match="do not fit"):
            linear(torch.ones(3, 4), None, updates)
