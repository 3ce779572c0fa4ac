"""An engine that shares its steps among owners, and cuts them by the clock, answers as for each alone."""

from dataclasses import replace

import pytest
import torch

from handrail.core.owner import Owner
from handrail.engine import step_costs
from handrail.engine.engine import Engine, SequenceError
from handrail.engine.sampling import Sampler
from handrail.engine.scheduler import SchedulerCapacity
from tests.support.checkpoints import tiny_smolvlm
from tests.support.engines import Picture, make_engine, make_ops, make_prompt, words

NEW_TOKENS = 12


class SeededRecorder(list):
    def __init__(self, seed):
        self.sampler = Sampler(temperature=1.0, generator=torch.Generator().manual_seed(seed))

    def choose(self, logits, history):
        self.append(logits.clone())
        return self.sampler.choose(logits, history)


def timed_engine(network, block_count):
    network.encoder.may_pause = True
    return Engine(network, SchedulerCapacity(block_count, 48, 4), times_steps=True)


def run(engine, numbered_prompts):
    """One arrives in each step. Returns each one's tokens and logits, in the order in which they end."""
    arriving, running, results = list(numbered_prompts), {}, {}
    while arriving or running:
        if arriving:
            number, prompt = arriving.pop(0)
            recorder = SeededRecorder(number)
            running[engine.add(prompt, recorder)] = number, recorder
        for sequence in engine.step():
            number, recorder = running[sequence]
            if len(recorder) == NEW_TOKENS:
                engine.remove(sequence)
                del running[sequence]
                results[number] = sequence.tokens, torch.stack(recorder).tolist()
    return results


@pytest.mark.parametrize("block_count", [7, 99])
def test_no_seeded_reply_changes_by_a_bit(monkeypatch, block_count):
    monkeypatch.setattr(step_costs, "_SHARED_S", 0)  # so that even this model's steps are cut
    plain = make_engine(tiny_smolvlm(), make_ops("native"))
    work = [
        *[(Owner("heavy", 0), [words(20)]) for _ in range(10)],
        (Owner("heavy", 1), [words(100)]),
        (Owner("video"), [words(3), Picture(5, (41, 70)), words(9)]),
        (Owner("picture"), [Picture(1), words(2)]),
        (Owner("short"), [words(4)]),
    ]

    def prompts():
        return enumerate(replace(make_prompt(plain, parts), owner=owner) for owner, parts in work)

    alone = {pair[0]: run(plain, [pair])[pair[0]] for pair in prompts()}
    shared = run(timed_engine(plain.network, block_count), prompts())
    assert shared == alone
    assert list(shared).index(13) < list(shared).index(9), "the last to come passes the heavy request"


def test_any_error_in_a_tower_fails_only_its_own_sequence(monkeypatch):
    def run_out(*_):
        raise MemoryError

    engine = timed_engine(make_engine(tiny_smolvlm(), make_ops("native")).network, 9)
    monkeypatch.setattr(engine.network.encoder, "encode", run_out)
    text = engine.add(make_prompt(engine, [words(1)]), Sampler())
    picture = engine.add(make_prompt(engine, [Picture(1)]), Sampler())
    assert engine.step() == [text]
    with pytest.raises(SequenceError, match="ran out of memory") as failure:
        engine.step()
    assert failure.value.sequence is picture
    engine.remove(picture)
    assert engine.step() == [text]
