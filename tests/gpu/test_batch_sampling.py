"""The batch's sampler against the one for single rows, whose own oracle is transformers."""

import contextlib
import random
from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch

from handrail.engine import batch_sampling
from handrail.engine.batch_sampling import draw_tokens
from handrail.engine.sampling import Draw, Sampler, draw_token

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode")

OPTIONS = {
    "top_k": [1, 2, 5, 20, 200, 10**30],
    "top_p": [0.0, 0.3, 0.8, 0.95, 0.9999],
    "min_p": [0.01, 0.3, 1.0],
    "typical_p": [0.0, 0.2, 0.9],
    "repetition_penalty": [0.5, 1.25, 3.0],
    "presence_penalty": [-2.0, 0.5],
    "frequency_penalty": [-0.3, 1.0],
    "logit_bias": [{3: 4.0, 0: -100.0}, {1: 1e300, 2: 1e299}, {4: 1}],
}


@contextlib.contextmanager
def never_waiting(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def make_logits(rng, width):
    """From no ties at all to nothing but ties."""
    logits = torch.randn(width, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    logits *= rng.choice([0.3, 3.0])
    logits = rng.choice(
        [logits, logits.bfloat16().float(), logits.round(), logits.clamp(max=0.1), logits * 0]
    )
    if rng.random() < 0.2:
        logits[5::3] = -torch.inf
    return logits


def make_draw(rng, logits):
    options = {name: rng.choice(values) for name, values in OPTIONS.items() if rng.random() < 0.35}
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    sampler = Sampler(rng.choice([0, 1e-320, 0.3, 0.7, 1, 5.0]), **options, generator=generator)
    generated = rng.choices(logits.topk(5).indices.tolist(), k=rng.choice([0, 1, 9]))
    history = [len(logits) + rng.choice([0, 10**6]), *rng.choices(range(len(logits)), k=20), *generated]
    allowed = None
    if rng.random() < 0.25:  # a tokenizer may have more tokens than the model has logits, or fewer
        flags = np.random.default_rng(rng.getrandbits(32)).random(len(logits) + rng.choice([-4, 500]))
        allowed = np.packbits(flags < rng.choice([0, 0.01, 0.5]), bitorder="little")
    return Draw(sampler, array("i", history), generated, allowed, rng.choice([None, None, 0, 3, 20]))


def twin(draw):
    return replace(draw, sampler=replace(draw.sampler, generator=draw.sampler.generator.clone_state()))


def check(rows, draws, device):
    expected = [draw_token(row, twin(draw)) for row, draw in zip(rows, draws, strict=True)]
    given = [row.to(device, copy=True) for row in rows]
    with never_waiting(device):
        pending = draw_tokens(given, draws)
    drawn = pending.wait()
    assert pending.tokens.tolist() == [one.token for one in drawn]
    torch.testing.assert_close(given, rows, rtol=0, atol=0, equal_nan=True, check_device=False)
    for row, draw, ours, theirs in zip(rows, draws, drawn, expected, strict=True):
        assert 0 <= ours.token < len(row)
        assert ours.is_dead_end == theirs.is_dead_end
        if not theirs.is_dead_end:
            assert ours.token == theirs.token, draw.sampler
            check_score(row, ours.score, theirs.score)


def check_score(logits, ours, theirs):
    """Tokens that tie may come in either order."""
    assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
    values = [value for _, value in theirs.alternatives]
    assert [value for _, value in ours.alternatives] == pytest.approx(values, abs=1e-4)
    tokens = [token for token, _ in ours.alternatives]
    assert len(set(tokens)) == len(tokens)
    logprobs = logits.log_softmax(0).nan_to_num(-9999, neginf=-9999)
    assert logprobs[tokens].tolist() == pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize(("rows", "batches"), [(1, 150), (4, 50), (60, 12)])
@pytest.mark.quick
def test_any_batch_draws_what_each_row_would_alone(device, rows, batches, monkeypatch):
    monkeypatch.setattr(batch_sampling, "_WIDE_LOGITS", 20_000)
    rng = random.Random(rows)
    for _ in range(batches):
        logits = [make_logits(rng, rng.choice([8, 128, 1000, 4096, 4099])) for _ in range(rows)]
        check(logits, [make_draw(rng, row) for row in logits], device)


@pytest.mark.parametrize("options", [{}, {"top_k": 20}, {"top_p": 0.9}, {"top_k": 20, "top_p": 0.8}])
def test_a_whole_vocabulary_is_drawn_from_step_after_step(device, options):
    rng = random.Random(0)
    samplers = [Sampler(0.7, **options, generator=torch.Generator().manual_seed(seed)) for seed in range(4)]
    for _ in range(2):
        check(
            [make_logits(rng, 151_936) for _ in samplers], [one.describe_draw([]) for one in samplers], device
        )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_numbers_give_a_token_and_harm_no_other_row(device, value):
    rng = random.Random(1)
    logits = [make_logits(rng, rng.choice([100, 3000])) for _ in range(90)]
    draws = [make_draw(rng, row) for row in logits]
    for whole, partly in zip(logits[::3], logits[1::3], strict=True):
        whole.fill_(value)
        partly[7::40] = value
    check(logits, draws, device)


def test_a_generator_advances_by_one_number_a_token_in_both_samplers(device):
    rng = random.Random(2)
    logits = [make_logits(rng, 300), torch.full((300,), torch.nan)]
    draws = [Draw(Sampler(1.0, top_p=0.5, generator=torch.Generator().manual_seed(1)), []) for _ in logits]
    twins = [twin(draw) for draw in draws]
    draw_tokens([row.to(device) for row in logits], draws).wait()
    for row, draw in zip(logits, twins, strict=True):
        draw_token(row.to(device), draw)
    second = torch.rand(2, dtype=torch.float64, generator=torch.Generator().manual_seed(1))[1].item()
    assert [draw.sampler.next_point() for draw in (*draws, *twins)] == [second] * 4
