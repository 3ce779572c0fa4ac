"""Calls that choose their tokens together on a GPU get what transformers draws from the same logits."""

import warnings

import pytest
import torch
import transformers

from handrail.patches.accelerate import decoding
from handrail.patches.accelerate.decoding import Decoding, choose_tokens
from handrail.patches.accelerate.dry_run import prepare_call
from tests.support.acceleration import PROMPT, spy
from tests.support.checkpoints import tiny_llama

pytestmark = pytest.mark.quick

STEPS = 6
QWEN = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9}
CALLS = [
    QWEN,
    QWEN | {"num_return_sequences": 3, "eos_token_id": [0, 1, 2]},
    QWEN | {"repetition_penalty": 2.0, "max_new_tokens": 4},
    QWEN | {"top_p": 0.5},
    {"do_sample": True, "top_k": 0, "min_p": 0.05, "typical_p": 0.9, "renormalize_logits": True},
    {"do_sample": True, "top_k": 0},
    {"do_sample": True, "top_k": 5, "epsilon_cutoff": 0.1},
    {},
    {"eos_token_id": [0, 1, 2], "min_new_tokens": 2},
]


@pytest.fixture
def model(device, monkeypatch):
    monkeypatch.setattr(decoding, "_SYNCHRONOUS_DEVICES", ())
    return tiny_llama(eos_token_id=None, pad_token_id=3).to(device)


def arguments_for(model, options):
    return {"input_ids": PROMPT.to(model.device), "max_new_tokens": STEPS, **options}


def open_call(model, options, seed=0):
    prepared = prepare_call(
        transformers.GenerationMixin.generate, model, arguments_for(model, options), frozenset()
    )
    return Decoding(prepared, None, torch.Generator(model.device).manual_seed(seed), is_exact=True)


def make_logits(call):
    """[steps, rows, vocabulary], with ties, and with the likely tokens among those that the model has."""
    device = call.tokens.device
    logits = torch.randn(STEPS, len(call.tokens), 151_936 if device.type == "cuda" else 300, device=device)
    logits[..., :12] += 12
    logits[..., 99:] -= 30
    return logits.bfloat16().float()


def test_each_call_draws_what_transformers_does_and_as_many_numbers(model, device):
    calls = [open_call(model, options, seed) for seed, options in enumerate(CALLS)]
    logits = {call: make_logits(call) for call in calls}
    logits[calls[1]][1, 0, 0] += 50  # one row ends early
    logits[calls[1]][:, 1, :3] -= 50  # and one never
    for step in range(STEPS):
        assert not choose_tokens({call: list(logits[call][step]) for call in calls if not call.is_finished})
    assert all(call.is_finished for call in calls)
    assert calls[1].tokens[0, -4:].tolist() == [3] * 4
    for seed, (call, options) in enumerate(zip(calls, CALLS, strict=True)):
        steps = iter(logits[call])
        with model.lm_head.register_forward_hook(lambda *_, steps=steps: next(steps)[:, None]):
            torch.manual_seed(seed)
            assert call.tokens.tolist() == model.generate(**arguments_for(model, options)).tolist(), options
        assert torch.rand((), device=device) == torch.rand((), device=device, generator=call._generator)


def test_calls_with_equal_warpers_share_them_and_one_wait(model, device, monkeypatch):
    calls = [open_call(model, options | {"eos_token_id": [0, 1]}) for options in CALLS[:3]]
    logits = {call: list(make_logits(call)[0]) for call in calls}
    sorts = spy(monkeypatch, transformers.TopPLogitsWarper, "__call__")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        errors = choose_tokens(logits)
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert not errors
    assert [len(scores) for _, scores in sorts] == [5]
    assert sum("called a synchronizing" in str(one.message) for one in caught) == (device.type == "cuda")


def test_a_call_with_bad_logits_or_a_bad_processor_fails_alone(model):
    sound, not_numbers = open_call(model, QWEN), open_call(model, QWEN)
    stray = open_call(model, QWEN | {"sequence_bias": [[[10**6], 1.0]]})
    logits = {call: list(make_logits(call)[0]) for call in (not_numbers, stray, sound)}
    logits[not_numbers][0][5] = torch.nan
    errors = choose_tokens(logits)
    assert {call: type(error) for call, error in errors.items()} == {
        not_numbers: RuntimeError,
        stray: ValueError,
    }
    alone = open_call(model, QWEN)
    choose_tokens({alone: logits[sound]})
    assert sound.latest == alone.latest != []
