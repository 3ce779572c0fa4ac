"""Models take turns under random load, on a clock that skips every wait. Their workers are scripted."""

import asyncio
import random
import selectors
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from handrail.core.errors import HandrailError
from handrail.core.events import Done, Reply
from handrail.core.limits import QueueLimits
from handrail.core.model import ModelInfo, ModelKind, ModelState
from handrail.core.requests import HandlerRequest
from handrail.core.specs import HandlerSpec
from handrail.core.streams import ask
from handrail.core.upstream import IsModelReady
from handrail.settings.options import ResidencyOptions
from handrail.supervisor import instance, memory, model
from handrail.supervisor.process import WorkerOptions
from handrail.targets.memory_estimates import MemoryEstimate
from handrail.targets.plan import ModelPlan
from handrail.wire.frames import Ask, Batch, BatchTaken, Load, Loaded
from tests.support.scripted_workers import ScriptedWorker

LOAD_S = 1.0
REQUEST = HandlerRequest(b"", "", "")


class SkippingSelector(selectors.SelectSelector):
    now_s = time.monotonic() + 10**6

    def select(self, timeout):
        assert timeout is not None, "everything waits, and no timer is set"
        self.now_s += timeout + 1e-6
        return []


class SimulatedWorker(ScriptedWorker):
    """It takes its time over each request, and then asks its callee, if it has one."""

    def __init__(self, server, name):
        super().__init__(None)
        self.server, self.name, self.group_id = server, name, id(self)
        self._batches = []

    def send(self, frame):
        later = asyncio.get_running_loop().call_later
        if isinstance(frame, Load):
            later(self.server.load_s.get(self.name, LOAD_S), self.say, Loaded({}))
        elif isinstance(frame, Batch):
            self._batches += frame.requests
            if len(self._batches) == 1:
                self._begin()
        elif isinstance(frame, Reply) and frame.final:
            self._finish(frame.content or Done())
        else:
            super().send(frame)

    def _begin(self):
        later, work_s = asyncio.get_running_loop().call_later, self.server.work_s[self.name]
        if callee := self.server.callees.get(self.name):
            later(work_s, self.say, Ask(self._batches[0], IsModelReady(callee)))
        else:
            later(work_s, self._finish, Done())

    def _finish(self, content):
        self.say(Reply(self._batches.pop(0), content, final=True))
        self.say(BatchTaken())
        if self._batches:
            self._begin()

    async def end(self, grace_s):
        self.server.workers.pop(self.group_id, None)
        self.group_id = None
        return "exited"


class SimulatedServer:
    def __init__(self, monkeypatch, budget, sizes, work_s, callees=(), timeout_s=0):
        self.sizes, self.work_s, self.callees = sizes, work_s, dict(callees)
        self.workers, self.peak = {}, 0
        self.load_s, self.estimates = {}, dict(sizes)
        self._monkeypatch, self._pool = monkeypatch, memory.MemoryPool(budget)
        lazy, limits = ResidencyOptions(is_lazy=True), QueueLimits(timeout_s)
        self.models = {
            name: model.SupervisedModel(
                ModelPlan(ModelInfo(name, ModelKind.HANDLER), HandlerSpec("handler.py", "Handler", name)),
                WorkerOptions(name, queue=limits, residency=lazy, memory=self._pool),
                services=SimpleNamespace(answer=self._answer),
            )
            for name in sizes
        }

    def run(self, scenario):
        async def inline(function, *arguments):
            return function(*arguments)

        async def main():
            await asyncio.gather(*(one.start() for one in self.models.values()))
            try:
                async with asyncio.timeout(1000):
                    await scenario()
            finally:
                await asyncio.gather(*(one.stop() for one in self.models.values()))

        selector = SkippingSelector()
        with self._monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: selector.now_s)
            patch.setattr(asyncio, "to_thread", inline)
            patch.setattr(instance, "spawn_worker", self._spawn)
            patch.setattr(
                model, "estimate_memory", lambda spec, _: MemoryEstimate(*[self.estimates[spec.folder]] * 2)
            )
            patch.setattr(
                memory, "_timed_group_memory", lambda ids: ({one: self.workers[one] for one in ids}, 0)
            )
            with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
                runner.run(main())
        assert not self.workers

    async def ask(self, name):
        """Returns how long it took."""
        began_s = time.monotonic()
        await ask(self.models[name], REQUEST, Done)
        return time.monotonic() - began_s

    async def _answer(self, question, _):
        await self.ask(question.name)
        yield Done()

    async def _spawn(self, options):
        worker = SimulatedWorker(self, options.name)
        self.workers[worker.group_id] = self.sizes[options.name]
        self.peak = max(self.peak, sum(self.workers.values()))
        return worker


@pytest.mark.parametrize("seed", range(24))
def test_no_request_is_lost_or_waits_for_ever_and_only_calls_between_models_exceed_the_budget(
    monkeypatch, caplog, seed
):
    chance, names = random.Random(seed), "abcdef"
    callees = {name: chance.choice(names[at + 1 :]) for at, name in enumerate(names[:3]) if seed % 2}
    sizes = {name: chance.choice([1, 2, 2, 3, 6]) for name in names}
    work_s = {name: chance.choice([0.05, 0.3, 1]) for name in names}
    server, waits_s, answers = SimulatedServer(monkeypatch, 6, sizes, work_s, callees), [], Counter()

    async def client(name):
        end_s, pause_s = time.monotonic() + 100, chance.choice([0, 0, 5])
        while time.monotonic() < end_s:
            if chance.random() < 0.1:  # it hangs up
                await asyncio.wait([task := asyncio.create_task(server.ask(name))], timeout=chance.random())
                task.cancel()
                await asyncio.wait([task])
            waits_s.append(await server.ask(name))
            answers[name] += 1
            await asyncio.sleep(pause_s * chance.random())

    server.run(lambda: asyncio.gather(*map(client, [*names, *chance.choices(names, k=4)])))
    # The clients never let up, so a model that was passed over would wait for the whole 100 s.
    assert max(waits_s) < (80 if callees else 35)
    assert server.peak <= 6 or (callees and "beyond --memory-budget" in caplog.text)


def test_a_wait_for_room_ends_with_the_timeout_and_spares_the_running_request(monkeypatch):
    server = SimulatedServer(monkeypatch, 1, {"a": 1, "b": 1}, {"a": 9, "b": 1}, timeout_s=10)

    async def scenario():
        running = asyncio.gather(server.ask("a"), server.ask("a"))
        await asyncio.sleep(2)
        with pytest.raises(HandrailError, match="'b' found no room in --memory-budget within 10 s"):
            await server.ask("b")
        await running
        await server.ask("b")

    server.run(scenario)


def test_an_unload_lets_begun_work_finish_and_a_later_request_loads_the_model_again(monkeypatch):
    server = SimulatedServer(monkeypatch, None, {"a": 1}, {"a": 5})
    one = server.models["a"]

    async def scenario():
        await one.wake()
        running, unload = asyncio.create_task(server.ask("a")), asyncio.create_task(one.unload())
        await asyncio.sleep(1)
        await asyncio.gather(running, unload, server.ask("a"))
        assert (one.state, one.activity.usage["loads"]) == (ModelState.READY, 2)
        await one.unload()
        assert (one.state, server.workers) == (ModelState.IDLE, {})

    server.run(scenario)


def test_a_first_load_that_has_stopped_growing_does_not_hold_up_other_first_loads(monkeypatch):
    server = SimulatedServer(monkeypatch, 9, {"a": 1, "b": 1}, {"a": 1, "b": 1})
    server.load_s["a"], server.estimates = 600, {"a": 0, "b": 0}

    async def scenario():
        slow = asyncio.create_task(server.ask("a"))
        await asyncio.sleep(1)
        assert 5 < await server.ask("b") < 20
        await slow

    server.run(scenario)


def test_an_unload_ends_a_load_that_nothing_waits_for_and_frees_its_room(monkeypatch):
    server = SimulatedServer(monkeypatch, 1, {"a": 1, "b": 1}, {"a": 1, "b": 1})
    server.load_s["a"] = 10**6

    async def scenario():
        await asyncio.wait([abandoned := asyncio.create_task(server.ask("a"))], timeout=5)
        abandoned.cancel()
        await server.models["a"].unload()
        assert (server.models["a"].state, server.workers) == (ModelState.IDLE, {})
        del server.load_s["a"]
        await asyncio.gather(server.ask("b"), server.ask("a"))

    server.run(scenario)


def test_a_successor_takes_the_requests_that_a_drain_held_and_their_cancellation(monkeypatch):
    server = SimulatedServer(monkeypatch, None, {"old": 1, "new": 1}, {"old": 50, "new": 1})
    old, new = server.models.values()

    async def scenario():
        await old.wake()
        begun, unload = asyncio.create_task(server.ask("old")), asyncio.create_task(old.unload())
        await asyncio.sleep(1)
        held, abandoned = (asyncio.create_task(server.ask("old")) for _ in range(2))
        await asyncio.sleep(1)
        old.move_waiting(new)
        assert (old.activity.running, old.activity.waiting, new.activity.waiting) == (1, 0, 2)
        abandoned.cancel()
        assert await held < 5
        await asyncio.gather(begun, unload)
        assert (old.state, new.activity.begun) == (ModelState.IDLE, 1)

    server.run(scenario)
