"""torch's operations, traced and run as the kernels' instructions."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from handrail.core.specs import Weights
from handrail.engine.models.lowering.graph import LoweringError, Operation
from handrail.engine.models.lowering.program import build_program
from handrail.engine.models.lowering.stages import InputStage, StepArguments
from handrail.engine.models.lowering.trace import RefusingReads, StepTracer
from handrail.engine.ops import _kernels
from handrail.engine.ops.native import NativeOps

WIDTH = 42  # no multiple of a vector
GAINS = torch.linspace(-2, 3, WIDTH)


def rotate_pairs(x):
    return x * x.cos() + torch.stack([-x[:, 1::2], x[:, ::2]], dim=2).flatten(1) * x.sin()


def norm_heads(x):
    heads = x.view(-1, 6, 7).transpose(0, 1)
    return (heads * torch.rsqrt(heads.pow(2).mean(-1, keepdim=True) + 1e-6)).transpose(0, 1)


def change_in_place(x):
    own, spare = x.clone(), torch.empty_like(x)
    own[:, 3:9].mul_(x[:, :1])
    spare[:, :20], spare[:, 20:] = own[:, 22:], own[:, :22]
    return functional.pad(spare, (0, 5))


def route(x):
    scores = functional.linear(x / 100, torch.outer(GAINS[:12], GAINS.cos()).sin())
    groups = scores.view(-1, 3, 4).topk(2)[0].sum(-1)
    kept = torch.zeros_like(groups).scatter_(1, groups.topk(2)[1], 1).repeat_interleave(4, 1)
    chosen = scores.masked_fill(~kept.bool(), -torch.inf).topk(3)[1]
    return torch.cat([scores.softmax(1).gather(1, chosen), chosen.float()], dim=1)


FUNCTIONS = [
    *(torch.sigmoid, torch.tanh, torch.relu, functional.silu, functional.gelu, functional.softplus),
    *(rotate_pairs, norm_heads, change_in_place, route),
    lambda x: (x * 3).exp(),
    lambda x: functional.gelu(x, approximate="tanh"),
    lambda x: functional.layer_norm(x, [WIDTH], GAINS, GAINS.flip(0)),
    lambda x: torch.where(x > 1, 1 - x.clamp(-2, 9), x.roll(5, 1) ** 3) / (GAINS + 3),
    lambda x: x.view(-1, 6, 7).sum(1),
    lambda x: (x * x + 1).floor().log() + ((x > 1) | (x < -2) & (x > -4)),
]


@pytest.fixture(params=_kernels.instruction_sets())
def native(request):
    torch.manual_seed(0)
    return lambda threads=2: NativeOps(Weights.EXACT, request.param, threads)


@torch.inference_mode()
def lower(function, ops):
    tracer, example = StepTracer(ops), torch.randn(2, WIDTH)
    tracer.add_stage(InputStage(0), [], example, is_pure=True)
    with RefusingReads(tracer), tracer:
        result = function(example)
    program = build_program(tracer.graph, tracer.graph.pack(tracer.cells(result)))
    return lambda rows: program(ops.run_tasks, StepArguments(None, [rows], (), None, (), {}))


def test_instructions_give_what_torch_gives_in_any_batch(native):
    rows = torch.randn(9, WIDTH) * torch.logspace(-2, 1.3, 9)[:, None]
    for number, function in enumerate(FUNCTIONS):
        result = lower(function, native())(rows)
        expected = function(rows).flatten(1)
        torch.testing.assert_close(result, expected, rtol=3e-5, atol=3e-6, msg=f"{number}: {{}}".format)
        assert torch.equal(lower(function, native(threads=1))(rows[4:5]), result[4:5])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + x.roll(1, 0), "mixes tokens"),
        (lambda x: x - x.mean(0), "mixes tokens"),
        (lambda x: x * torch.arange(len(x))[:, None], "unlike the others"),
        (lambda x: x if x[0, 0].item() > 0 else -x, "local_scalar_dense"),
        (lambda x: x if x.tolist()[0][0] > 0 else -x, "in Python"),
        (lambda x: x.bfloat16().float(), "half type"),
        (lambda x: x.long().float(), "to_copy"),
        (lambda x: functional.pad(x, (0, 1), value=2), "constant_pad_nd"),
        (lambda x: x.cumsum(1), "cumsum"),
    ],
)
def test_what_a_trace_cannot_stand_for_is_refused(function, reason):
    with pytest.raises(LoweringError, match=reason):
        lower(function, NativeOps(Weights.EXACT, "portable", 1))


@pytest.mark.parametrize(
    ("place", "number"),
    [(0, 99), (0, Operation.SUM), (1, 6), (2, 0), (3, 1), (4, 3), (6, 9), (7, -1), (8, 0), (11, 1), (12, 4)],
)
def test_the_kernels_refuse_instructions_that_leave_their_buffers(place, number):
    """Each operand is a start, a width, an offset and a count."""
    table = np.array([Operation.ADD, 1, 4, 0, 4, 5, 4, 0, 4, 1, 0, 0, 1], np.int32)
    memory = np.ones(18, np.float32)
    call = (4, (table, np.float32([2]), 0, 2, memory))
    _kernels.run(0, 1, (call,))
    assert memory.tolist() == [1] * 2 + [3] * 8 + [1] * 8
    table[place] = number
    with pytest.raises(ValueError, match="do not fit"):
        _kernels.run(0, 1, (call,))


@pytest.mark.parametrize("starts", [[], [0], [1, 2], [0, 1], [0, 3], [0, 2, 2], [0, 3, 2]])
def test_the_kernels_refuse_parts_that_are_not_the_rows_in_order(starts):
    table = np.array([Operation.ADD, 0, 1, 0, 1, 0, 1, 0, 1, 1, 0, 0, 1], np.int32)
    memory = np.ones(2, np.float32)
    call = (4, (table, np.float32([2]), 0, 2, memory))
    _kernels.run(0, 1, (call,), np.int32([0, 1, 2]).tobytes())
    assert memory.tolist() == [3, 3]
    with pytest.raises(ValueError, match="do not fit"):
        _kernels.run(0, 1, (call,), np.int32(starts).tobytes())
