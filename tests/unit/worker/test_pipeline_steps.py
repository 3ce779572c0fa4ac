"""The sharing of an encoder's steps and of a pipeline's threads, with invented work."""

import threading
from contextlib import closing
from functools import partial
from queue import SimpleQueue

import pytest

from handrail.core.errors import HandrailError
from handrail.core.phases import Phase
from handrail.core.runtime import Call
from handrail.worker.runtimes.pipeline.call_threads import CallThreads
from handrail.worker.runtimes.pipeline.steps import StepLoop
from tests.support.servers import wait_until


def new_call(key="a", tell=lambda report: None):
    return Call(0, None, lambda reply: None, key, tell=tell)


class GatedSteps:
    """Each step waits to be let through. A sequence is a name, and its result is that in capitals."""

    def __init__(self):
        self.loop, self._begun, self._gate = StepLoop(1), SimpleQueue(), threading.Semaphore(0)
        self.submit(["first"])
        self.loop.start()
        assert self._begun.get(timeout=10) == ["first"]

    def submit(self, names, call=None, size=4096):
        """By default each fills a step."""
        return self.loop.submit(call or new_call(), self._compute, names, [size] * len(names))

    def next(self):
        self._gate.release()
        return self._begun.get(timeout=10)

    def drain(self):
        self._gate.release(1000)

    def _compute(self, names):
        self._begun.put(names)
        assert self._gate.acquire(timeout=10)
        return [name.upper() for name in names]


@pytest.fixture
def steps():
    yield (gated := GatedSteps())
    gated.drain()
    gated.loop.stop()


def test_requests_share_a_step_and_only_the_one_at_fault_fails(steps):
    reports = []
    good = steps.submit(["a", "b"], new_call(tell=reports.append), size=5)
    bad, other = steps.submit([None], size=5), steps.submit(["c"], new_call("b"), size=5)
    assert set(steps.next()) == {"a", "b", "c", None}
    steps.drain()
    assert (good.result(10), other.result(10)) == (["A", "B"], ["C"])
    assert isinstance(bad.exception(10), AttributeError)
    assert [report.phase for report in reports] == [Phase.QUEUE, Phase.COMPUTE]


def test_keys_take_turns_and_a_short_request_passes_long_ones(steps):
    for name in "xyz":
        steps.submit([name] * 300)
    steps.submit(["other key"] * 300, new_call("b"))
    assert [steps.next() for _ in range(6)].count(["other key"]) == 3
    steps.submit(["short"])
    assert ["short"] in [steps.next() for _ in range(4)]


def test_a_cancelled_list_gets_no_further_step(steps):
    future = steps.submit(["long"] * 300, call := new_call())
    assert steps.next() == ["long"]
    call.cancelled = True
    steps.submit(["next"] * 400)
    assert steps.next() == ["next"]
    assert isinstance(future.exception(10), HandrailError)


def test_large_calls_are_bounded_by_key_and_hold_up_no_small_one():
    begun, done = [], threading.Event()
    with closing(CallThreads()) as threads:

        def work(name):
            begun.append(name)
            with threads.unlocked():
                done.wait(10)

        calls = [new_call() for _ in range(20)]
        for call in calls:
            threads.submit(call, partial(work, "large"), is_large=True)
        calls[-1].cancelled = True
        threads.submit(new_call("b"), partial(work, "other key"), is_large=True)
        threads.submit(new_call(), partial(work, "small"), is_large=False)
        wait_until(lambda: len(begun) >= 10)
        assert sorted(begun) == [*["large"] * 8, "other key", "small"]
        assert calls[-1].ended
        done.set()
        wait_until(lambda: begun.count("large") == 19)


def test_two_steps_may_end_out_of_order_and_a_list_keeps_its_own(monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    last_is_done = threading.Event()

    def compute(numbers):
        if numbers == [0]:
            assert last_is_done.wait(10)
        elif numbers == [5]:
            last_is_done.set()
        return [-number for number in numbers]

    (loop := StepLoop(2)).start()
    try:
        assert loop.submit(new_call(), compute, range(6), [4096] * 6).result(20) == [0, -1, -2, -3, -4, -5]
    finally:
        loop.stop()
