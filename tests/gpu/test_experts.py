"""Triton's grouped products, against plain linear layers in torch."""

import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.ops.cuda import experts as kernels
from handrail.engine.ops.cuda.ops import TritonOps
from handrail.engine.ops.interface import Activation
from handrail.engine.ops.matrices import Codebook
from handrail.engine.ops.quantise import to_four_bits
from handrail.engine.ops.reference import TorchOps
from tests.support.experts import densely, lazy_experts, norm_by_expert, random_experts, random_routing

COUNT, WIDTH, INNER = 5, 144, 48


def make_step(tokens, choices, device, dtype):
    rows = torch.randn(tokens, WIDTH).to(device, dtype)
    return rows, *(one.to(device) for one in random_routing(tokens, COUNT, choices))


def assert_as_in_torch(experts, weights, layer, step):
    rows, *routing = step
    actual = experts(*step)
    expected = densely(TorchOps(weights, device=rows.device), layer, rows.float(), *routing)
    assert actual.dtype is rows.dtype
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < max(3 * torch.finfo(rows.dtype).eps, 1e-5)


def gated_layer():
    down = random_experts(COUNT, WIDTH, INNER)
    return random_experts(COUNT, 2 * INNER, WIDTH), Activation.SILU_GATE, down, None


@pytest.mark.parametrize("weights", [Weights.EXACT, Weights.INT8, Weights.NF4])
def test_any_number_of_rows_is_multiplied(device, dtype, monkeypatch, weights):
    monkeypatch.setattr(kernels, "_SORTED_AT_ONCE", 64)
    layer = gated_layer()
    experts = TritonOps(weights, "", device, dtype).experts(*layer)
    for tokens in (1, 25, 70, *([600] if device.type == "cuda" else [])):
        assert_as_in_torch(experts, weights, layer, make_step(tokens, 2, device, dtype))


def test_stored_codes_with_a_models_own_activation_and_norm(device):
    up, down = (
        lazy_experts([to_four_bits(torch.randn(shape) / 9, Codebook.FP4, 32) for _ in range(COUNT)])
        for shape in ((INNER, WIDTH), (WIDTH, INNER))
    )
    layer = (up, torch.tanh, down, norm_by_expert)
    experts = TritonOps(Weights.EXACT, "", device, torch.float16).experts(*layer)
    assert_as_in_torch(experts, Weights.EXACT, layer, make_step(3, 1, device, torch.float16))


@pytest.mark.parametrize("kind", [TritonOps, TorchOps])
def test_a_live_models_transposed_experts_are_not_copied(device, kind):
    live = [
        torch.zeros(COUNT, *shape).to(device, torch.float16) for shape in ((WIDTH, 2 * INNER), (INNER, WIDTH))
    ]
    layer = (lazy_experts(live[0].mT), Activation.SILU_GATE, lazy_experts(live[1].mT), None)
    experts = kind(Weights.EXACT, "", device, torch.float16, borrows=True).experts(*layer)
    for weights in live:
        weights.normal_(std=0.1)
    assert_as_in_torch(experts, Weights.EXACT, layer, make_step(3, 2, device, torch.float16))


@pytest.mark.cuda
def test_a_graph_follows_new_routes(device):
    layer, step = gated_layer(), make_step(4, 2, device, torch.float16)
    experts, graph = (
        TritonOps(Weights.EXACT, "", device, torch.float16).experts(*layer),
        torch.cuda.CUDAGraph(),
    )
    experts(*step)
    with torch.cuda.graph(graph):
        result = experts(*step)
    for held, new in zip(step, make_step(4, 2, device, torch.float16), strict=True):
        held.copy_(new)
    graph.replay()
    assert torch.equal(result, experts(*step))
