"""The cycles of calls that take a real server long to tell from slow work."""

import asyncio
import time
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from handrail.core.access import Caller, current_caller
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.requests import TensorRequest
from handrail.supervisor.calls import OpenCall
from handrail.timing.progress import Execution, Progress
from handrail.triton.deadlocks import DeadlockDetector, await_call


@dataclass(eq=False)
class Worker:
    batch_began_ns: int | None
    held_calls: tuple = ()


@pytest.mark.parametrize(
    ("batch_age_s", "call_age_s", "instances", "overlaps", "is_failed"),
    [
        pytest.param(12, 11, 1, False, True, id="stuck"),
        pytest.param(12, 1, 1, False, False, id="young call"),
        pytest.param(11, 12, 1, False, False, id="later batch"),
        pytest.param(11, 12, 1, True, True, id="later batch that lacks the turn"),
        pytest.param(1, 12, 1, True, False, id="young batch"),
        pytest.param(None, 11, 1, False, False, id="between batches"),
        pytest.param(12, 11, 2, False, False, id="another instance"),
    ],
)
def test_a_threads_call_to_itself_fails_only_after_its_batch_has_long_stood_still(
    batch_age_s, call_age_s, instances, overlaps, is_failed
):
    async def check():
        now_ns, deadlocks = time.monotonic_ns(), DeadlockDetector()
        info = ModelInfo("m", ModelKind.TRITON)
        worker = Worker(batch_age_s and now_ns - batch_age_s * 10**9)
        workers = [worker, Worker(None)][:instances]
        model = SimpleNamespace(
            info=info, is_starting=False, workers_for=lambda _: workers, overlaps=overlaps
        )
        call = OpenCall(0, TensorRequest(()), Progress(), sink=object(), on_end=lambda *_: None)
        with deadlocks.watch(model, worker, blocks_batch=False) as wait:
            await_call(model, call)
            wait.began_ns = now_ns - call_age_s * 10**9
            deadlocks._check()
        return call.has_ended

    assert asyncio.run(check()) == is_failed


@pytest.mark.parametrize(
    ("overlaps", "is_decoupled", "call_age_s", "is_failed"),
    [(True, False, 0, True), (False, False, 11, False), (True, True, 0, False), (True, True, 11, True)],
)
def test_a_call_that_began_in_an_earlier_batch_is_stuck_only_if_it_needs_the_turn(
    overlaps, is_decoupled, call_age_s, is_failed
):
    async def check():
        now_ns, deadlocks = time.monotonic_ns(), DeadlockDetector()
        info = ModelInfo("m", ModelKind.TRITON, is_decoupled=is_decoupled)
        model = SimpleNamespace(info=info, is_starting=False, overlaps=overlaps)
        call = OpenCall(
            0, TensorRequest(()), Progress(execution=Execution(1, 0)), sink=object(), on_end=lambda *_: None
        )
        worker = Worker(now_ns, held_calls=(call,))
        with deadlocks.watch(model, worker, blocks_batch=True) as wait:
            await_call(model, call)
            wait.began_ns = now_ns - call_age_s * 10**9
            deadlocks._check()
        return call.has_ended

    assert asyncio.run(check()) == is_failed


@pytest.mark.parametrize(("models", "cycle"), [(None, "'m' -> 'm'"), (("other",), "a model -> a model")])
def test_a_cycle_names_only_the_models_that_its_caller_may_use(models, cycle):
    async def describe():
        current_caller.set(Caller(models=models))
        deadlocks, worker = DeadlockDetector(), Worker(time.monotonic_ns())
        info = ModelInfo("m", ModelKind.TRITON)
        model = SimpleNamespace(info=info, is_starting=False, workers_for=lambda _: [worker], overlaps=False)
        with deadlocks.watch(model, worker, blocks_batch=True) as wait:
            await_call(model, OpenCall(0, TensorRequest(()), Progress()))
            return deadlocks.cycle_through(wait)

    assert asyncio.run(describe()) == cycle
