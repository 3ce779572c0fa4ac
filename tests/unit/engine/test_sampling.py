import numpy as np
import pytest
import torch
import transformers

from handrail.engine.sampling import Sampler

LOGITS = torch.tensor([0.5, 2.0, -1.0, 1.7, 0.0, 1.1, -0.2, 0.8])
HISTORY = [1, 6, 1]
OPTIONS = [
    {"temperature": 1.0},
    {"temperature": 0.5},
    {"temperature": 1.0, "top_k": 3},
    {"temperature": 2.0, "top_p": 0.6},
    {"temperature": 1.0, "top_p": 0.99},
    {"temperature": 0.7, "min_p": 0.2},
    {"temperature": 1.0, "typical_p": 0.3},
    {"temperature": 0.8, "top_k": 5, "top_p": 0.8, "repetition_penalty": 3.0},
    {"temperature": 1.5, "top_k": 7, "top_p": 0.95, "min_p": 0.2, "typical_p": 0.6},
    {"temperature": 1.0, "repetition_penalty": 2.0, "logit_bias": {6: 3.0, 3: -1.0}},
]


def transformers_shares(logits, options):
    """`generate` is asked for the rules, so that their order is its own too."""
    options = {"top_k": 0, **options}
    bias = [[[token], value] for token, value in options.pop("logit_bias", {}).items()]
    config = transformers.GenerationConfig(do_sample=True, sequence_bias=bias or None, **options)
    model = transformers.GenerationMixin()
    model.config = transformers.LlamaConfig()
    rules = model._get_logits_processor(config, len(HISTORY), device="cpu", model_kwargs={})
    return rules(torch.tensor([HISTORY]), logits[None].double())[0].softmax(0)


def seeded(seed=0, **options):
    return Sampler(**options, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("options", OPTIONS)
def test_draws_follow_the_distribution_that_transformers_samples(options):
    expected, sampler = transformers_shares(LOGITS, options), seeded(**options)
    draws = torch.tensor([sampler.choose(LOGITS, HISTORY) for _ in range(4000)])
    shares = draws.bincount(minlength=len(LOGITS)).double() / len(draws)
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.025, rtol=0)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("spread", [0.3, 3.0, 4.5])
def test_a_wide_vocabulary_keeps_the_very_tokens_that_transformers_keeps(options, spread):
    logits = spread * torch.randn(20_000, generator=torch.Generator().manual_seed(1))
    logits[100::7] = -torch.inf
    expected, sampler = transformers_shares(logits, options).numpy(), Sampler(**options)
    tokens, weights = sampler._candidates(sampler._adjust(logits.numpy(), HISTORY, ()))
    assert tokens[weights > 0].tolist() == np.flatnonzero(expected).tolist()
    np.testing.assert_allclose(weights / weights.sum(), expected[tokens], rtol=1e-4)


def test_a_forbidden_token_is_never_drawn():
    sampler, logits = seeded(temperature=1.0), LOGITS.index_fill(0, torch.tensor([0, 3, 7]), -torch.inf)
    assert {sampler.choose(logits, HISTORY) for _ in range(500)} == {1, 2, 4, 5, 6}


def test_top_p_sorts_only_the_few_tokens_that_can_matter(monkeypatch):
    sizes, sort = [], np.sort
    monkeypatch.setattr(np, "sort", lambda values: sizes.append(len(values)) or sort(values))
    seeded(temperature=1.0, top_p=0.9).choose(torch.cat([LOGITS, torch.full((50_000,), -15.0)]), HISTORY)
    assert sizes == [len(LOGITS)]


@pytest.mark.parametrize(
    "sampler",
    [Sampler(), Sampler(1e-320), Sampler(5.0, top_k=1), Sampler(5.0, top_p=0.0), Sampler(5.0, min_p=1.0)],
)
def test_the_limits_of_each_option_are_greedy(sampler):
    assert {sampler.choose(LOGITS, HISTORY) for _ in range(30)} == {1}


@pytest.mark.parametrize(
    ("options", "generated", "token"),
    [
        ({"repetition_penalty": 1.5}, [], 3),
        ({"logit_bias": {2: 3.5}}, [], 2),
        ({"presence_penalty": 2.0, "frequency_penalty": 2.0}, [], 1),
        ({"presence_penalty": 0.4}, [1], 3),
        ({"presence_penalty": 0.2}, [1, 6, 1], 1),
        ({"frequency_penalty": 0.2}, [1], 1),
        ({"frequency_penalty": 0.2}, [1, 6, 1], 3),
        ({"presence_penalty": -2.0}, [0], 0),
    ],
)
def test_penalties_and_bias_move_the_greedy_choice_and_leave_the_logits_alone(options, generated, token):
    logits = LOGITS.clone()
    assert Sampler(**options).choose(logits, HISTORY, generated) == token
    assert torch.equal(logits, LOGITS)


def test_a_seed_holds_whatever_is_drawn_in_between():
    alone, among, other = (seeded(seed, temperature=1.0) for seed in (5, 5, 6))
    expected = [alone.choose(LOGITS, HISTORY) for _ in range(30)]
    pairs = [(among.choose(LOGITS, HISTORY), other.choose(LOGITS, HISTORY)) for _ in range(30)]
    assert [first for first, _ in pairs] == expected != [second for _, second in pairs]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_numbers_still_give_a_token(options, value):
    for logits in (torch.full_like(LOGITS, value), LOGITS.index_fill(0, torch.tensor([2]), value)):
        assert seeded(**options).choose(logits, HISTORY) in range(len(LOGITS))
