"""The steps of recurrent layers, on the kernels and in plain torch."""

import inspect

import pytest
import torch
from torch.nn import functional
from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention
from transformers.models.mamba.modeling_mamba import mamba_selective_state_update

from handrail.core.specs import Weights
from handrail.engine.blocks import Span
from handrail.engine.ops import _kernels
from handrail.engine.ops.native import NativeOps
from handrail.engine.ops.recurrence import ScanInputs
from handrail.engine.ops.reference import TorchOps

LENGTHS = (70, 5)
# Each piece is a sequence, a length, and the slots that it reads and writes.
STEPS = [
    [(0, 1, 1, 0), (1, 1, 1, 1)],
    [(1, 2, 1, 2), (0, 67, 0, 0)],
    [(0, 1, 0, 1), (1, 1, 2, 2)],
    [(1, 1, 2, 0), (0, 1, 1, 1)],
]
WHOLE = [[(0, 70, 0, 0)], [(1, 5, 0, 0)]]


@pytest.fixture(params=_kernels.instruction_sets())
def native(request):
    torch.manual_seed(0)
    return lambda threads=2: NativeOps(Weights.EXACT, request.param, threads)


def run_steps(ops, steps, state_shape, compute):
    """`compute` takes the step's operations, the states, and which of the sequences' rows it has."""
    states, done, rows, results = torch.full((3, *state_shape), torch.nan), [0, 0], [], []
    for step in steps:
        spans, own = [], []
        for sequence, length, *slots in step:
            spans.append(Span(done[sequence], length, (), *slots))
            own += [sum(LENGTHS[:sequence]) + place for place in range(spans[-1].start, spans[-1].end)]
            done[sequence] += length
        results.append(compute(ops.recurrence(spans), states, own))
        rows += own
    return torch.cat(results)[torch.tensor(rows).argsort()]


def check(native, state_shape, compute, expected):
    in_pieces = run_steps(native(), STEPS, state_shape, compute)
    assert torch.equal(in_pieces, run_steps(native(threads=1), WHOLE, state_shape, compute))
    for result in (in_pieces, run_steps(TorchOps(Weights.EXACT), STEPS, state_shape, compute)):
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


def test_convolution_matches_torch_however_it_is_cut_up(native):
    for taps, channels, silu in [(4, 531, True), (3, 7, False), (1, 16, True)]:
        check_convolution(native, taps, channels, silu)


def check_convolution(native, taps, channels, silu):
    rows, weight = torch.randn(sum(LENGTHS), channels), torch.randn(taps, channels)
    rows[3] *= 100
    bias, expected = None if silu else torch.randn(channels), []
    for own in rows.split(LENGTHS):
        padded = functional.pad(own.T, (taps - 1, 0))
        expected.append(functional.conv1d(padded, weight.T[:, None], bias, groups=channels).T)
    check(
        native,
        (taps - 1, channels),
        lambda step, states, own: step.convolve(states, rows[own], weight, bias, silu=silu),
        functional.silu(torch.cat(expected)) if silu else torch.cat(expected),
    )


def test_a_scan_matches_transformers_however_it_is_cut_up(native):
    for is_delta in (True, False):
        for heads, key_size, value_size, decays in [(4, 19, 85, 1), (2, 5, 6, 5), (70, 18, 1, 18)]:
            check_scan(native, (heads, key_size, value_size), decays, is_delta)


def check_scan(native, shape, decays, is_delta):
    rows, (heads, key_size, value_size) = sum(LENGTHS), shape
    query, key = torch.randn(2, rows, 2, key_size)
    log_decay = -(torch.rand(rows, heads, decays) ** 4)
    log_decay[9] = -100
    inputs = ScanInputs(query, key, torch.randn(rows, heads, value_size), log_decay, torch.rand(rows, heads))
    by_head = [one.repeat_interleave(heads // 2, 1) for one in (query, key)]
    sequences = zip(*(one.split(LENGTHS) for one in (*by_head, *inputs[2:])), strict=True)
    check(
        native,
        shape,
        lambda step, states, own: step.scan(states, ScanInputs(*(x[own] for x in inputs)), is_delta=is_delta),
        torch.cat([(delta_rule if is_delta else selective_scan)(*one) for one in sequences]),
    )


def delta_rule(*inputs):
    batch = (one[None] for one in inputs)
    return inspect.unwrap(recurrent_kimi_delta_attention)(*batch, None, False, True)[0][0]


def selective_scan(query, key, value, log_decay, strength):
    """A head is an entry of transformers' batch."""
    state, update = torch.zeros(*value.shape[1:], key.shape[2]), inspect.unwrap(mamba_selective_state_update)
    tokens = zip(
        value, strength[..., None], (log_decay / strength[..., None])[:, :, None], key, query, strict=True
    )
    return torch.stack([update(state, *token) for token in tokens])


@pytest.mark.parametrize("span", [Span(0, 2, (), 0, 3), Span(1, 2, (), 3, 0), Span(0, 3, ()), Span(0, 1, ())])
def test_the_kernels_refuse_spans_that_leave_their_buffers(native, span):
    step, rows = native().recurrence([span]), torch.ones(2, 1, 1)
    with pytest.raises(ValueError, match="do not fit"):
        step.convolve(torch.zeros(3, 1, 1), rows[:, 0], torch.ones(2, 1), None, silu=False)
    with pytest.raises(ValueError, match="do not fit"):
        step.scan(torch.zeros(3, 1, 1, 1), ScanInputs(rows, rows, rows, rows, rows[:, 0]), is_delta=True)
