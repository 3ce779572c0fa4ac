"""One version of a Triton model against scripted workers."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import wraps

import pytest

from handrail.core import backlog, usage
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Failure, Readiness, Reading, Reply, TensorFault, TensorResult
from handrail.core.model import ModelInfo, ModelKind, ModelState
from handrail.core.requests import TensorRequest
from handrail.core.specs import TritonSpec
from handrail.core.statistics import FailureReason
from handrail.core.streams import ask, stream
from handrail.core.tensors import zeros
from handrail.core.upstream import IsModelReady, Usage
from handrail.schemas.model_config import is_decoupled, parse_config
from handrail.supervisor import worker_client
from handrail.supervisor.process import WorkerOptions
from handrail.targets.plan import ModelPlan
from handrail.triton.model import TritonModel
from handrail.triton.scheduling import unsupported_scheduling
from handrail.triton.signatures import signature_of
from handrail.wire.frames import Ask, BatchTaken, Cancel, Loaded, Probe, Withdraw
from tests.support.scripted_workers import script_workers

TENSOR = {"name": "X", "data_type": "TYPE_INT32", "dims": [1]}
DECOUPLED = {"model_transaction_policy": {"decoupled": True}}
RESULT = TensorResult((zeros("X", "INT32", (1, 1)),))
PART = TensorResult(RESULT.outputs, is_last=False)


class Services:
    """Answers by the name in the question."""

    def __init__(self):
        self.closed = asyncio.Queue()

    async def answer(self, question, ask):
        try:
            yield Reading(1)
            if question.name == "hangs":
                await asyncio.Event().wait()
            if question.name == "fails":
                raise HandrailError("No.", ErrorCode.NOT_FOUND)
        finally:
            self.closed.put_nowait(question.name)


def build(services=None, folder="", count=1, **fields):
    groups = [{"kind": "KIND_CPU", "count": count}]
    fields = {"max_batch_size": 4, "input": [TENSOR], "output": [TENSOR], "instance_group": groups} | fields
    config = parse_config(json.dumps(fields), "m")
    info = ModelInfo("m", ModelKind.TRITON, signature=signature_of(config), is_decoupled=is_decoupled(config))
    plan = ModelPlan(info, TritonSpec("", str(folder), "m", 1, json.dumps(config)))
    return TritonModel(plan, WorkerOptions("m"), services or Services())


@asynccontextmanager
async def started(monkeypatch, details=(), count=1, **fields):
    workers = script_workers(monkeypatch, dict(details))
    await (model := build(count=count, **fields)).start()
    yield model, *(workers.get_nowait() for _ in range(count))
    await model.stop()


def in_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 60)))


def infer(model, rows=1):
    return asyncio.create_task(ask(model, TensorRequest((zeros("X", "INT32", (rows, 1)),)), TensorResult))


def open_stream(model):
    return stream(model, TensorRequest(RESULT.outputs, takes_stream=True))


async def collect(events):
    return [event async for event in events]


@in_loop
async def test_statistics_count_rows_batches_and_each_kind_of_failure(monkeypatch):
    async with started(monkeypatch, dynamic_batching={"default_queue_policy": {"max_queue_size": 3}}) as (
        model,
        worker,
    ):
        broken, *batched, cancelled, rejected, invalid = (infer(model, rows) for rows in (1, 1, 2, 1, 1, 5))
        call_id, _ = await worker.take()
        cancelled.cancel()
        await asyncio.wait([cancelled, rejected, invalid])
        worker.say(Reply(call_id, Failure("No.", ErrorCode.USER_CODE), final=True))
        worker.say(BatchTaken())
        for call_id in (await worker.received.get()).requests:
            worker.say(Reply(call_id, RESULT, final=True))
        assert await asyncio.gather(*batched) == [RESULT, RESULT]
        codes = [task.exception().code for task in (broken, rejected, invalid)]
        assert codes == [ErrorCode.USER_CODE, ErrorCode.UNAVAILABLE, ErrorCode.INVALID]
        statistics = model.statistics
        assert statistics.failures == dict.fromkeys(FailureReason, 1)
        assert (statistics.success.count, statistics.fail.count, statistics.inference_count) == (2, 4, 3)
        assert {rows: batch.count for rows, batch in statistics.batches.items()} == {3: 1}
        assert statistics.success.ns == statistics.queue.ns + statistics.compute.ns
        assert worker.received.empty()


@in_loop
async def test_a_decoupled_model_needs_a_stream_and_an_error_in_one_counts_as_a_failure(monkeypatch):
    async with started(monkeypatch, **DECOUPLED) as (model, worker):
        with pytest.raises(HandrailError, match="is decoupled") as caught:
            await infer(model)
        assert caught.value.code is ErrorCode.UNSUPPORTED
        for events in ([], [PART, PART], [TensorFault("No.", ErrorCode.INTERNAL), PART]):
            responses = asyncio.create_task(collect(open_stream(model)))
            call_id, _ = await worker.take()
            for frame in (
                *(Reply(call_id, each, False) for each in events),
                Reply(call_id, None, True),
                BatchTaken(),
            ):
                worker.say(frame)
            assert await responses == events
        assert model.statistics.success.count == 2
        assert model.statistics.failures == {FailureReason.OTHER: 1, FailureReason.BACKEND: 1}


@in_loop
async def test_a_stream_that_outruns_its_reader_is_cancelled_once_and_ends_in_an_error(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_UNREAD_BYTES", 10_000)
    async with started(monkeypatch, **DECOUPLED) as (model, worker):
        first = asyncio.create_task(anext(events := open_stream(model)))
        call_id, _ = await worker.take()
        worker.say(Reply(call_id, PART, final=False))
        await first
        for _ in range(20):  # a reader that keeps up may read any amount
            worker.say(Reply(call_id, PART, final=False))
            await anext(events)
        for _ in range(1000):
            worker.say(Reply(call_id, PART, final=False))
        assert await worker.received.get() == Cancel(call_id)
        assert [await anext(events) for _ in range(10)] == [PART] * 10
        with pytest.raises(HandrailError, match="ahead of its caller"):
            await anext(events)
        assert worker.received.empty()


@in_loop
async def test_unread_streams_share_one_bound_and_the_furthest_behind_loses(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 10_000)

    async def left_unread(count):
        first = asyncio.create_task(anext(events := open_stream(model)))
        call_id, _ = await worker.take()
        for reply in [Reply(call_id, PART, final=False)] * count + [Reply(call_id, RESULT, final=True)]:
            worker.say(reply)
        worker.say(BatchTaken())
        await first
        return events

    async with started(monkeypatch, **DECOUPLED) as (model, worker):
        for _ in range(3):  # a caller that leaves gives its room back
            await (await left_unread(8)).aclose()
        near, far, late = [await left_unread(count) for count in (2, 6, 3)]
        with pytest.raises(HandrailError, match="and this one the most"):
            await anext(far)
        assert (await collect(near), await collect(late)) == ([PART, RESULT], [PART, PART, RESULT])


@in_loop
async def test_a_dead_copys_counts_stay_in_the_totals_and_its_levels_go(monkeypatch):
    async with started(monkeypatch, count=2) as (model, *workers):
        for worker in workers:
            worker.say(Usage({usage.VISION_HITS: 3, usage.KV_BLOCKS: 10}))
        workers[0].kill()
        while not model.activity.restarts:
            await asyncio.sleep(0)
        assert model.activity.usage == {usage.VISION_HITS: 6, usage.KV_BLOCKS: 10}


@in_loop
async def test_preserve_ordering_holds_a_response_until_the_earlier_ones_are_out(monkeypatch):
    async with started(monkeypatch, count=3, dynamic_batching={"preserve_ordering": True}) as (
        model,
        *workers,
    ):
        first, second, third = (infer(model) for _ in workers)
        ids = [(await worker.take())[0] for worker in workers]
        finished = []
        for task in (first, third):
            task.add_done_callback(finished.append)
        workers[2].say(Reply(ids[2], RESULT, final=True))
        second.cancel()
        assert await workers[1].received.get() == Cancel(ids[1])
        workers[0].say(Reply(ids[0], Failure("No.", ErrorCode.INTERNAL), final=True))
        await asyncio.gather(first, third, return_exceptions=True)
        assert finished == [first, third]


@in_loop
async def test_drain_returns_after_the_running_and_the_queued_requests(monkeypatch):
    async with started(monkeypatch) as (model, worker):
        requests = [infer(model), infer(model)]
        drained = asyncio.create_task(model.drain())
        for request in requests:
            call_id, _ = await worker.take()
            assert not drained.done()
            worker.say(Reply(call_id, RESULT, final=True))
            worker.say(BatchTaken())
            await request
        await drained


@in_loop
async def test_only_a_model_with_the_hook_is_asked_whether_it_is_ready(monkeypatch):
    async with started(monkeypatch) as (model, worker):
        assert await model.is_ready()
        assert worker.received.empty()
    assert not await model.is_ready()


@in_loop
async def test_checks_of_readiness_share_a_call_and_silence_or_death_is_no(monkeypatch):
    async with started(monkeypatch, details={"is_ready": "", "version": "1"}) as (model, worker):
        assert model.details == {"version": "1"}
        with monkeypatch.context() as patch:
            patch.setattr(worker_client, "PROBE_TIMEOUT_S", 0)
            assert await asyncio.gather(model.is_ready(), model.is_ready()) == [False, False]
            assert not await model.is_ready()
        assert (worker.received.get_nowait(), worker.received.qsize()) == (Probe(), 0)
        worker.say(Readiness(False))
        worker.say(Ask(0, IsModelReady("answers")))  # its replies show that the late answer has been read
        await worker.received.get(), await worker.received.get()
        for answer, is_ready in [(Readiness(True), True), (Readiness(False), False), (None, False)]:
            checks = asyncio.gather(model.is_ready(), model.is_ready())
            assert await worker.received.get() == Probe()
            worker.say(answer)
            assert await checks == [is_ready] * 2


@in_loop
async def test_every_ask_of_a_loading_worker_gets_one_final_reply(monkeypatch):
    workers, services = script_workers(monkeypatch, details=None), Services()
    start = asyncio.create_task((model := build(services)).start())
    worker = await workers.get()
    await worker.received.get()
    cancelled = Failure("The request was cancelled.", ErrorCode.CANCELLED)
    for name, ending in [
        ("answers", None),
        ("fails", Failure("No.", ErrorCode.NOT_FOUND)),
        ("hangs", cancelled),
    ]:
        worker.say(Ask(1, IsModelReady(name)))
        assert await worker.received.get() == Reply(1, Reading(1), final=False)
        worker.say(Withdraw(1))
        assert (await worker.received.get(), await services.closed.get()) == (Reply(1, ending, True), name)
    worker.say(Ask(2, IsModelReady("never starts")))
    worker.say(Withdraw(2))
    assert await worker.received.get() == Reply(2, cancelled, final=True)
    worker.say(Ask(3, IsModelReady("hangs")))
    await worker.received.get()
    worker.kill()
    assert await services.closed.get() == "hangs"
    with pytest.raises(HandrailError, match="failed to load"):
        await start
    await model.stop()


@in_loop
async def test_each_instance_is_told_its_name_kind_and_device(monkeypatch):
    workers = script_workers(monkeypatch, details=None)
    groups = [{"kind": "KIND_GPU", "count": 2, "gpus": [1, 3]}, {"name": "own", "kind": "KIND_MODEL"}]
    start = asyncio.create_task((model := build(instance_group=groups)).start())
    told = []
    for _ in range(5):
        spec = (await (worker := await workers.get()).received.get()).spec
        told.append(f"{spec.instance_name} {spec.instance_kind} {spec.device_id}")
        worker.say(Loaded({}))
    await start
    assert told == ["m_0_0 GPU 1", "m_0_0 GPU 3", "m_0_1 GPU 1", "m_0_1 GPU 3", "own_0 MODEL 0"]
    await model.stop()


def warm_up(batch_size=1, **fields):
    return [
        {
            "name": "w",
            "batch_size": batch_size,
            "inputs": {"X": {"data_type": "TYPE_INT32", "dims": [1], **fields}},
        }
    ]


@in_loop
async def test_a_request_waits_until_the_warm_up_is_over(monkeypatch):
    workers = script_workers(monkeypatch, details={})
    start = asyncio.create_task((model := build(model_warmup=warm_up(zero_data=True))).start())
    request = infer(model, rows=2)
    call_id, _ = await (worker := await workers.get()).take()
    worker.say(BatchTaken())
    worker.say(Ask(0, IsModelReady("hangs")))
    assert (await worker.received.get()).content == Reading(1)
    assert model.state is ModelState.LOADING
    worker.say(Reply(call_id, RESULT, final=True))
    call_id, sent = await worker.take()
    worker.say(Reply(call_id, RESULT, final=True))
    await asyncio.gather(start, request)
    assert (sent.inputs[0].shape, model.statistics.success.count) == ((2, 1), 1)
    await model.stop()


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (warm_up(), "needs zero_data"),
        (warm_up(5, zero_data=True), "batch size is 5"),
        (warm_up(zero_data=True, dims=[-1]), "needs fixed dims"),
        (warm_up(zero_data=True, dims=[2**40]), "over 1 GiB"),
        (warm_up(zero_data=True, data_type="TYPE_FP32"), "data-type is 'FP32'"),
        (warm_up(input_data_file="absent"), "Cannot read warmup/absent"),
        (warm_up(input_data_file="short"), "Expected 4, got 2"),
        (warm_up(input_data_file="../outside"), "is not inside warmup/"),
    ],
)
def test_a_wrong_warm_up_fails_the_load_before_any_worker_starts(tmp_path, monkeypatch, samples, cause):
    workers = script_workers(monkeypatch, details={})
    (tmp_path / "warmup").mkdir()
    (tmp_path / "warmup/short").write_bytes(b"12")
    (tmp_path / "outside").write_bytes(b"1234")
    with pytest.raises(HandrailError, match=f"'m' failed to load: its warm-up 'w' .*{cause}"):
        asyncio.run(build(folder=tmp_path, model_warmup=samples).start())
    assert workers.empty()


@pytest.mark.parametrize(
    ("fields", "refused"),
    [
        ({"sequence_batching": {"iterative_sequence": True}}, []),
        (
            {"dynamic_batching": {"preserve_ordering": True}, **DECOUPLED},
            ["preserve_ordering on a decoupled model"],
        ),
        ({"sequence_batching": {"oldest": {"preserve_ordering": True}}}, []),
    ],
)
def test_the_options_that_are_not_built_are_named(fields, refused):
    assert list(unsupported_scheduling(parse_config(json.dumps(fields), "m"))) == refused


@in_loop
async def test_a_drain_lets_an_open_sequence_end_and_holds_new_ones_whole(monkeypatch):
    def step(sequence_id, **flags):
        parameters = {"sequence_id": sequence_id, **flags}
        return asyncio.create_task(
            ask(model, TensorRequest(RESULT.outputs, parameters=parameters), TensorResult)
        )

    async def answer(worker, asked):
        call_id, request = await worker.take()
        worker.say(Reply(call_id, RESULT, final=True))
        worker.say(BatchTaken())
        await asked
        return request.parameters["sequence_id"]

    workers = script_workers(monkeypatch, {})
    await (model := build(sequence_batching={"max_sequence_idle_microseconds": 10**9})).start()
    await answer(first := await workers.get(), step(1, sequence_start=True))
    unload = asyncio.create_task(model.unload())
    held, broken = step(2, sequence_start=True), [step(3, sequence_start=True), step(3), step(3)]
    assert await answer(first, step(1)) == 1
    broken.pop(1).cancel()
    for ending in await asyncio.gather(*broken, return_exceptions=True):
        assert "one of its requests was cancelled" in str(ending)
    assert await answer(first, step(1, sequence_end=True)) == 1
    await unload
    assert await answer(await workers.get(), held) == 2
    await model.stop()
