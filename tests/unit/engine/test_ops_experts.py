"""Experts on every instruction set that this CPU runs and in torch, against plain linear layers."""

import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.ops import _kernels
from handrail.engine.ops.interface import Activation
from handrail.engine.ops.matrices import Codebook
from handrail.engine.ops.native import NativeOps
from handrail.engine.ops.quantise import to_four_bits
from handrail.engine.ops.reference import TorchOps
from tests.support.experts import densely, lazy_experts, norm_by_expert, random_experts, random_routing

COUNT, WIDTH, INNER = 5, 70, 40


@pytest.fixture(params=_kernels.instruction_sets())
def native(request):
    torch.manual_seed(0)
    return lambda weights=Weights.EXACT, threads=2: NativeOps(weights, request.param, threads)


def make_layer(activation=Activation.SILU_GATE, norm=None, convert=lambda matrix: matrix):
    up = random_experts(COUNT, INNER * (2 if activation is Activation.SILU_GATE else 1), WIDTH)
    down = random_experts(COUNT, WIDTH, INNER)
    up, down = (lazy_experts(list(map(convert, one.borrow())), one.bias) for one in (up, down))
    return up, activation, down, norm


FORMATS = {
    **{weights.value: (weights, lambda matrix: matrix) for weights in Weights},
    "bfloat16": (Weights.EXACT, torch.Tensor.bfloat16),
    "stored in four bits": (Weights.EXACT, lambda matrix: to_four_bits(matrix, Codebook.NF4, 64)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_experts_are_linear_layers_and_a_row_is_the_same_in_any_batch(native, name):
    weights, convert = FORMATS[name]
    layer, step = make_layer(convert=convert), (torch.randn(130, WIDTH), *random_routing(130, COUNT, 2))
    together = native(weights, 3).experts(*layer)(*step)
    torch.testing.assert_close(together, densely(native(weights), layer, *step))
    experts = native(weights, 1).experts(*layer)
    for rows in (slice(0, 0), slice(0, 1), slice(5, 8), slice(100, 130)):
        assert torch.equal(experts(*(one[rows] for one in step)), together[rows])


@pytest.mark.parametrize("name", [one for one in FORMATS if one != "auto"])
def test_torchs_experts_are_linear_layers(name):
    weights, convert = FORMATS[name]
    layer, step = make_layer(convert=convert), (torch.randn(9, WIDTH), *random_routing(9, COUNT, 2))
    ops = TorchOps(weights)
    torch.testing.assert_close(ops.experts(*layer)(*step), densely(ops, layer, *step))


@pytest.mark.parametrize("choices", [1, 3])
@pytest.mark.parametrize(
    ("activation", "norm"),
    [(torch.tanh, None), (Activation.GELU, norm_by_expert), (torch.tanh, norm_by_expert)],
)
def test_a_models_own_activation_and_norm_apply(native, activation, norm, choices):
    layer, step = make_layer(activation, norm), (torch.randn(9, WIDTH), *random_routing(9, COUNT, choices))
    for ops in (native(), TorchOps(Weights.EXACT)):
        torch.testing.assert_close(ops.experts(*layer)(*step), densely(ops, layer, *step))


def test_a_second_start_reads_no_expert(native, tmp_path):
    up, activation, down, _ = make_layer()
    up, down = up._replace(name="up"), down._replace(name="down")
    step, results = (torch.randn(9, WIDTH), *random_routing(9, COUNT, 2)), []
    for _ in range(2):
        ops = native(Weights.INT8)
        ops.cache_weights(tmp_path, "checkpoint", 2**20)
        results.append(ops.experts(up, activation, down)(*step))
        ops.finish_caching()
        up, down = up._replace(read=None), down._replace(read=None)
    assert torch.equal(*results)


def test_routing_that_does_not_fit_is_refused(native):
    experts, rows = native().experts(*make_layer()), torch.ones(2, WIDTH)
    for chosen, shares in [
        (torch.tensor([[0, 1], [2, COUNT]]), torch.ones(2, 2)),
        (torch.tensor([[0, 1], [2, -1]]), torch.ones(2, 2)),
        (torch.zeros(2, 2, dtype=torch.int32), torch.ones(2, 2)),
        (torch.zeros(3, 2, dtype=torch.int64), torch.ones(3, 2)),
        (torch.zeros(2, 2, dtype=torch.int64), torch.ones(2, 1)),
    ]:
        with pytest.raises(ValueError, match=r"no expert|not fit"):
            experts(rows, chosen, shares)
