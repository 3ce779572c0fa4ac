import pytest
import torch
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from handrail.engine.sampling import Sampler

LOGITS = torch.tensor([0.5, 2.0, -1.0, 1.7, 0.0, 1.1, -0.2, 0.8])
HISTORY = [1, 6, 1]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "penalty"),
    [(1.0, 0, 1.0, 1.0), (0.5, 0, 1.0, 1.0), (1.0, 3, 1.0, 1.0), (2.0, 0, 0.6, 1.0), (0.8, 5, 0.8, 3.0)],
)
def test_draws_follow_the_distribution_that_transformers_samples(temperature, top_k, top_p, penalty):
    rules = [
        RepetitionPenaltyLogitsProcessor(penalty),
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or len(LOGITS)),
        TopPLogitsWarper(top_p),
    ]
    expected = LogitsProcessorList(rules)(torch.tensor([HISTORY]), LOGITS[None].clone())[0].softmax(0)
    sampler = Sampler(temperature, top_k, top_p, penalty, torch.Generator().manual_seed(0))
    draws = torch.tensor([sampler.choose(LOGITS, HISTORY) for _ in range(4000)])
    shares = draws.bincount(minlength=len(LOGITS)) / len(draws)
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.025, rtol=0)


@pytest.mark.parametrize(
    "sampler", [Sampler(), Sampler(temperature=1e-300), Sampler(5.0, top_k=1), Sampler(5.0, top_p=0.0)]
)
def test_the_limits_of_each_option_are_greedy(sampler):
    assert {sampler.choose(LOGITS, HISTORY) for _ in range(30)} == {1}


def test_a_penalty_applies_to_greedy_choice_too():
    assert Sampler(repetition_penalty=1.5).choose(LOGITS, HISTORY) == 3
