"""A step is launched before the last one's tokens have reached the host. No answer may change for it."""

import contextlib
from dataclasses import replace

import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.engine import Engine, Prompt, SequenceError
from handrail.engine.ops import choose_gpu_ops
from handrail.engine.ops.reference import TorchOps
from handrail.engine.sampling import Sampler
from handrail.engine.scheduler import SchedulerCapacity
from handrail.engine.speculation import Drafting
from tests.support.checkpoints import tiny_decoder, tiny_smolvlm
from tests.support.engines import Picture, make_engine, make_prompt, words

pytestmark = pytest.mark.quick

ROOMY, CRAMPED = SchedulerCapacity(64), SchedulerCapacity(block_count=4, step_tokens=17)


class AsynchronousOps(TorchOps):
    is_asynchronous = True


@pytest.fixture
def ops(device):
    if device.type == "cuda":
        return choose_gpu_ops(Weights.EXACT, device, torch.float32)
    return AsynchronousOps(Weights.EXACT)


def write(engine, prompts, count=34):
    """The replies, of which each is a token longer than the last. One that failed is None."""
    samplers = [
        Sampler(index % 2, top_p=0.9, repetition_penalty=1.3, generator=torch.Generator().manual_seed(index))
        for index in range(len(prompts))
    ]
    sequences = [engine.add(*pair) for pair in zip(prompts, samplers, strict=True)]
    replies = {sequence: [] for sequence in sequences}
    left = {sequence: count + index for index, sequence in enumerate(sequences)}
    while left:
        try:
            for sequence in engine.step():
                replies[sequence].append(sequence.tokens[-1])
        except SequenceError as error:
            replies[error.sequence] = None
        for sequence in [one for one in left if replies[one] is None or len(replies[one]) == left[one]]:
            engine.remove(sequence)
            del left[sequence]
    return list(replies.values())


def on_the_cpu(model):
    return make_engine(model, TorchOps(Weights.EXACT), ROOMY)


@pytest.mark.parametrize("capacity", [ROOMY, CRAMPED], ids=["roomy", "cramped"])
def test_replies_are_those_of_steps_in_turn(ops, capacity):
    model = tiny_smolvlm()
    engines = make_engine(model, ops, capacity), on_the_cpu(model)
    conversations = [[words(31)], [words(1)], [words(3), Picture(2), words(40)], [words(32)]]
    actual, expected = (write(one, [make_prompt(one, parts) for parts in conversations]) for one in engines)
    assert actual == expected
    assert engines[0].free_blocks == capacity.block_count


def test_a_block_that_ends_in_a_drawn_token_is_cached_under_that_token(ops):
    engine, start = make_engine(tiny_decoder("qwen3"), ops, ROOMY), words(31)
    [reply] = write(engine, [Prompt(start)], count=1)  # only the step ahead has computed it
    assert reply != [0]
    sequences = [engine.add(Prompt([*start, token, 5]), Sampler()) for token in (reply[0], 0)]
    engine.step()
    assert [one.skipped for one in sequences] == [32, 0]


def test_a_draft_model_changes_no_reply(ops):
    model, prompts = tiny_decoder("qwen3"), [Prompt(words(9)), Prompt(words(3))]
    network = make_engine(model, ops, ROOMY).network
    engine = Engine(network, ROOMY, Drafting(model=network))
    assert write(engine, prompts) == write(on_the_cpu(model), prompts)
    assert engine.drafts.accepted


@pytest.mark.parametrize("failing_step", [0, 1, 5])
def test_a_step_without_memory_fails_one_sequence(ops, monkeypatch, failing_step):
    model, prompts = tiny_decoder("qwen3"), [Prompt(words(count)) for count in (70, 40, 5)]
    prompts.append(replace(prompts[0], tokens=[*prompts[0].tokens, 7]))  # it shares blocks that get lost
    engine, steps = make_engine(model, ops, ROOMY), iter(range(1000))
    compute = engine._runner.compute

    def run_out(*arguments):
        if next(steps) == failing_step:
            raise torch.OutOfMemoryError
        return compute(*arguments)

    monkeypatch.setattr(engine._runner, "compute", run_out)
    assert write(engine, prompts) == [None, *write(on_the_cpu(model), prompts)[1:]]
    assert engine.free_blocks == ROOMY.block_count


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_step_waits_for_the_whole_device(ops):
    engine = make_engine(tiny_smolvlm(), ops, ROOMY)
    prompts = [make_prompt(engine, parts) for parts in ([words(300)], [words(3), Picture(2)])]
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        assert list(map(len, write(engine, prompts))) == [34, 35]
