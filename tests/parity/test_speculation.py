"""Speculative decoding against the same engine without it, to the last bit."""

import random
from dataclasses import replace

import pytest
import torch

from handrail.core.errors import HandrailError
from handrail.core.specs import EngineOptions, Weights
from handrail.engine.engine import Engine, Prompt
from handrail.engine.loader import load_drafting
from handrail.engine.sampling import Sampler
from handrail.engine.scheduler import SchedulerCapacity
from handrail.engine.speculation import Drafting
from handrail.engine.speculation.lookup import PromptLookup
from handrail.worker.runtimes.generate.adapters import read_adapter
from tests.support.checkpoints import greedy_run, save_adapter, tiny_decoder, tiny_llama
from tests.support.engines import make_engine, make_ops, words

ROOMY, TIGHT = SchedulerCapacity(block_count=64), SchedulerCapacity(block_count=7, step_tokens=9)
NOTHING = Drafting(looks_up=False)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    random.seed(0)


class Dictation:
    """Chooses the given tokens whatever the logits are, and keeps those."""

    def __init__(self, tokens):
        self.tokens, self.logits = tokens, []

    def choose(self, logits, history):
        self.logits.append(logits)
        return self.tokens[len(self.logits) - 1]


def dictate(engine, prompts, replies):
    dictations = list(map(Dictation, replies))
    running = {engine.add(*pair): pair[1] for pair in zip(prompts, dictations, strict=True)}
    while running:
        for sequence in engine.step():
            if len(running[sequence].logits) == len(running[sequence].tokens):
                engine.remove(sequence)
                del running[sequence]
    return torch.stack([row for one in dictations for row in one.logits])


def edited(tokens):
    return [token if random.random() < 0.9 else words(1)[0] for token in tokens]


def draft_with(model):
    return Drafting(looks_up=False, model=make_engine(model, make_ops("native")).network)


@pytest.mark.parametrize("capacity", [ROOMY, TIGHT], ids=["roomy", "preempting"])
@pytest.mark.parametrize("weights", [Weights.AUTO, Weights.EXACT, Weights.INT8])
def test_logits_are_the_same_after_right_and_wrong_guesses(weights, capacity, tmp_path):
    model, ops = tiny_decoder("mistral", sliding_window=50), make_ops("native", weights)
    save_adapter(model, tmp_path)
    network = make_engine(model, ops).network
    adapters = [None, read_adapter(tmp_path, network), None]
    prompts = [Prompt(words(count), adapter=one) for count, one in zip((60, 45, 31), adapters, strict=True)]
    replies = [edited(prompt.tokens) for prompt in prompts]
    # The next turn reads the blocks that were filled while guessing.
    turns = [replace(one, tokens=one.tokens + reply) for one, reply in zip(prompts, replies, strict=True)]
    larger_vocabulary = replace(draft_with(tiny_llama(vocab_size=300)), looks_up=True)
    plain, *others = (Engine(network, capacity, one) for one in (NOTHING, Drafting(), larger_vocabulary))
    expected = dictate(plain, prompts, replies), dictate(plain, turns, [[5, 6]] * 3)
    assert plain.drafts.drafted == 0
    for engine in others:
        assert torch.equal(dictate(engine, prompts, replies), expected[0])
        assert 20 < engine.drafts.accepted < engine.drafts.drafted
        assert torch.equal(dictate(engine, turns, [[5, 6]] * 3), expected[1])
        assert engine.free_blocks == capacity.block_count


def test_a_model_that_drafts_for_itself_is_always_right_even_after_a_cached_prompt():
    model, ops, prompt = tiny_llama(), make_ops("native"), Prompt(words(70))
    plain = Engine(make_engine(model, ops).network, ROOMY, NOTHING)
    engine = Engine(plain.network, ROOMY, draft_with(model))
    [(expected, _)] = greedy_run(plain, [prompt], 60)
    for _ in range(2):
        assert greedy_run(engine, [prompt], 60)[0][0] == expected
    assert engine.drafts.accepted >= 58
    assert engine.drafts.drafted - engine.drafts.accepted <= 2  # past the end of each reply


def test_a_seed_gives_the_same_reply_up_to_the_end_of_the_context():
    model, ops, tokens = tiny_llama(max_position_embeddings=100), make_ops("native"), words(10)
    replies = []
    for drafting in (NOTHING, draft_with(model)):
        engine = Engine(make_engine(model, ops).network, ROOMY, drafting)
        sampler = Sampler(temperature=0.3, generator=torch.Generator().manual_seed(1))
        sequence = engine.add(Prompt(tokens), sampler)
        while len(sequence.tokens) < 100:
            engine.step()
        replies.append(sequence.tokens)
    assert replies[0] == replies[1]
    assert 0 < engine.drafts.accepted < engine.drafts.drafted


def test_a_draft_model_with_another_tokenizer_is_refused(tmp_path):
    tiny_llama(vocab_size=300).save_pretrained(tmp_path)
    with pytest.raises(HandrailError, match=r"cannot draft.* has 300 tokens, not 99"):
        load_drafting(EngineOptions(draft=str(tmp_path)), tiny_llama().config.to_dict(), "cpu")


def test_torch_makes_no_guesses_by_default_as_they_would_change_its_rounding():
    engine, tokens = make_engine(tiny_llama(), make_ops("torch")), words(30)
    dictate(engine, [Prompt(tokens)], [tokens])
    assert engine.drafts.drafted == 0


def test_lookup_prefers_the_longest_match_and_backs_off_when_it_keeps_failing():
    assert PromptLookup().propose([1, 2, 3, 4, 7, 9, 3, 4, 8, 1, 2, 3, 4], 2, 0.1) == [7, 9]
    assert PromptLookup().propose([1, 2, 3, 4], 5, 0.01) == []
    lookup, tokens, guesses = PromptLookup(), [], []
    for other in range(100, 130):  # the same three tokens, and then always something new
        for token in (other, 1, 2, 3):
            tokens.append(token)
            guess = lookup.propose(tokens, 5, 0.2)
        guesses.append(guess)
    assert guesses[1] == [101]
    assert not any(guesses[10:])
