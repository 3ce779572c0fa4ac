"""Whole layers in one call of the kernels, against the same operations one at a time."""

import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.ops import _kernels
from handrail.engine.ops.interface import Activation, Heads, LowRankPart, RmsNorm, RowUpdate, TransformerLayer
from handrail.engine.ops.native import NativeOps
from handrail.engine.ops.reference import TorchOps

WIDTH, INNER, HEADS = 70, 100, Heads(4, 2, 10)


def make_stack(ops, rows):
    torch.manual_seed(0)
    norm, layers, updates = RmsNorm(torch.randn(WIDTH), 0.1), [], {}
    shapes = [
        (80, WIDTH, norm),
        (WIDTH, 40, None),
        (2 * INNER, WIDTH, norm),
        (WIDTH, INNER, Activation.SILU_GATE),
    ]
    for _ in range(3):
        layers.append(
            TransformerLayer(*(ops.linear(torch.randn(*shape) / 9, None, first) for *shape, first in shapes))
        )
        for linear, (outputs, inputs, _) in zip(layers[-1], shapes, strict=True):
            part = LowRankPart(0, torch.randn(3, inputs) / 9, torch.randn(outputs, 3))
            updates[linear] = [RowUpdate(linear.prepare_update([part]), rows // 2, rows)]
    return layers, torch.randn(rows, WIDTH), ops.full_attention(HEADS, rows), updates


@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
@pytest.mark.parametrize("weights", [Weights.EXACT, Weights.AUTO, Weights.INT8])
@pytest.mark.parametrize("rows", [1, 75])
def test_layers_are_the_same_in_one_call_even_with_more_threads_than_cores(instruction_set, weights, rows):
    expected = TorchOps(weights).run_layers(*make_stack(NativeOps(weights, instruction_set, 1), rows))
    ops = NativeOps(weights, instruction_set, 19)
    stack = make_stack(ops, rows)
    for _ in range(5):  # which also shows that the input is left as it was
        assert torch.equal(ops.run_layers(*stack), expected)
