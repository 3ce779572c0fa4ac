"""Coroutines that run with no Task."""

import asyncio
from contextvars import ContextVar

import pytest
import uvloop

from handrail.core.eager import EagerRun, Wakeup, become_task


def start(coroutine):
    (run := EagerRun(coroutine)).advance()
    return run


def test_a_ring_resumes_at_once_and_only_once():
    async def scenario():
        first, second, steps = Wakeup(), Wakeup(), []

        async def work():
            steps.append("began")
            await first
            steps.append("rung")
            await second
            steps.append("set")

        start(work())
        assert steps == ["began"]
        first.ring()
        first.ring()
        assert steps == ["began", "rung"]
        await asyncio.sleep(0)
        second.set_result(None)
        assert steps == ["began", "rung"]
        await asyncio.sleep(0)
        assert steps == ["began", "rung", "set"]

    uvloop.run(scenario())


def test_it_keeps_a_context_of_its_own_through_threads_and_into_a_task():
    name = ContextVar("name", default="outside")

    async def scenario():
        seen = asyncio.get_running_loop().create_future()

        async def work():
            name.set("inside")
            in_thread = await asyncio.to_thread(name.get)
            await become_task()
            async with asyncio.timeout(10):
                seen.set_result((in_thread, name.get()))

        run = start(work())
        assert (await asyncio.wait_for(seen, 10), name.get()) == (("inside", "inside"), "outside")
        run.cancel()  # too late to matter

    uvloop.run(scenario())


@pytest.mark.parametrize("moment", ["waiting", "woken", "running", "handed over", "in a task"])
def test_a_cancel_arrives_once_whenever_it_comes(moment):
    async def scenario():
        wakeup, cleaned = Wakeup(), asyncio.Event()

        async def work():
            try:
                if moment in ("handed over", "in a task"):
                    await become_task()
                await wakeup
                if moment == "running":
                    run.cancel()
                    await Wakeup()
            except asyncio.CancelledError:
                run.cancel()
                await asyncio.to_thread(int)
                cleaned.set()
                raise

        run = start(work())
        if moment == "in a task":
            await asyncio.sleep(0)
        elif moment == "woken":
            wakeup.set_result(None)
        (wakeup.ring if moment == "running" else run.cancel)()
        await asyncio.wait_for(cleaned.wait(), 10)

    uvloop.run(scenario())
