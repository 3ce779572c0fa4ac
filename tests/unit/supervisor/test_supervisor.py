"""The supervisor against scripted workers, which keep an exact order of events as real ones cannot."""

import asyncio

import pytest

from handrail.core import backlog
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import HandlerItem, Reply, Text
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.requests import HandlerRequest
from handrail.core.specs import HandlerSpec
from handrail.core.streams import stream
from handrail.supervisor import model as supervisor
from handrail.supervisor.process import WorkerOptions
from handrail.targets.plan import ModelPlan
from handrail.wire.frames import BatchTaken, Cancel
from tests.support.scripted_workers import script_workers


def supervised(test):
    """Run an async test with a started model and a queue of the workers that were spawned for it."""

    async def run(monkeypatch):
        workers = script_workers(monkeypatch, details={})
        plan = ModelPlan(ModelInfo("m", ModelKind.HANDLER), HandlerSpec("", ""))
        model = supervisor.SupervisedModel(plan, WorkerOptions("m"))
        async with asyncio.timeout(60):
            await model.start()
            await test(model, workers)
            await model.stop()

    return lambda monkeypatch: asyncio.run(run(monkeypatch))


def submit(model, body):
    async def collect():
        return [event.text async for event in stream(model, HandlerRequest(body))]

    return asyncio.create_task(collect())


@supervised
async def test_interleaved_replies_reach_their_own_calls(model, workers):
    worker = await workers.get()
    first, second = submit(model, b"1"), submit(model, b"2")
    first_id, _ = await worker.take()
    assert worker.received.empty()
    worker.say(BatchTaken())
    second_id, _ = await worker.take()
    for call_id, text, final in [(first_id, "a", False), (second_id, "b", True), (first_id, "c", True)]:
        worker.say(Reply(call_id, Text(text), final))
    assert (await first, await second) == (["a", "c"], ["b"])
    assert worker.received.empty()


@supervised
async def test_only_a_call_that_the_worker_has_is_cancelled_there(model, workers):
    worker = await workers.get()
    sent, queued, kept = (submit(model, body) for body in (b"sent", b"queued", b"kept"))
    call_id, _ = await worker.take()
    queued.cancel()
    sent.cancel()
    assert await worker.received.get() == Cancel(call_id)
    worker.say(Reply(call_id, Text("late"), final=True))
    worker.say(BatchTaken())
    call_id, request = await worker.take()
    worker.say(Reply(call_id, None, final=True))
    assert (request.body, await kept) == (b"kept", [])


@supervised
async def test_a_death_fails_every_stream_in_the_worker_and_none_in_the_queue(model, workers):
    worker = await workers.get()
    *streams, queued = (submit(model, body) for body in (b"1", b"2", b"queued"))
    worker.say(Reply((await worker.take())[0], Text("half"), final=False))
    worker.say(BatchTaken())
    await worker.take()
    worker.kill()
    for one in streams:
        with pytest.raises(HandrailError, match="exited with status 1 and is being restarted"):
            await one
    replacement = await workers.get()
    call_id, request = await replacement.take()
    replacement.say(Reply(call_id, Text("whole"), final=True))
    assert (request.body, await queued) == (b"queued", ["whole"])


@supervised
async def test_stopping_fails_open_and_later_calls_and_restarts_nothing(model, workers):
    worker = await workers.get()
    calls = [submit(model, b"sent"), submit(model, b"queued")]
    await worker.take()
    await model.stop()
    errors = await asyncio.gather(*calls, submit(model, b"late"), return_exceptions=True)
    assert [error.code for error in errors] == [ErrorCode.UNAVAILABLE] * 3
    assert workers.empty()


@supervised
async def test_a_handlers_items_count_as_unread_too(model, workers):
    worker, item = await workers.get(), HandlerItem(bytes(backlog.MAX_UNREAD_BYTES // 2))
    first = asyncio.create_task(anext(events := stream(model, HandlerRequest(b""))))
    call_id, _ = await worker.take()
    for _ in range(4):
        worker.say(Reply(call_id, item, final=False))
    worker.say(Reply(call_id, None, final=True))
    await first
    with pytest.raises(HandrailError, match="ahead of its caller"):
        [event async for event in events]
