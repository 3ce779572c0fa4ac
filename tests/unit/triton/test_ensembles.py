"""Requests on their way through ensembles of invented models."""

import asyncio
import gc
import weakref
from contextlib import aclosing, suppress

import pytest

from handrail.core import backlog
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import TensorFault, TensorResult
from handrail.core.model import ModelState
from handrail.core.requests import TensorRequest
from handrail.core.statistics import FailureReason
from handrail.core.streams import stream
from handrail.core.tensors import Tensor
from tests.unit.triton.invented import Models, collect, number, numbers, request, step

MEBIBYTE = bytes(2**20)
STREAM = {"takes_stream": True}
DOUBLE_TWICE = [step("double", {"x": "b"}, {"y": "z"}), step("double", {"x": "a"}, {"y": "b"})]
COUNT_THEN_WORK = [step("count", {"x": "a"}, {"y": "b"}), step("work", {"x": "b"}, {"y": "z"})]
TWO_BRANCHES = [step("left", {"x": "a"}, {"y": "l"}), step("right", {"x": "a"}, {"y": "r"})]


@pytest.fixture
def models():
    async def count(x):
        for value in range(x):
            yield {"y": value}

    models = Models()
    models.add("double", lambda x: {"y": 2 * x})
    models.add("sum", lambda x, w=0: {"y": x + w}, inputs=("x", "w?"))
    models.add("count", count)
    return models


def run(work):
    async def alone():
        result = await asyncio.wait_for(work, 30)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return result

    return asyncio.run(alone())


def answers(ensemble, request):
    return [numbers(result.outputs) for result in run(collect(ensemble, request))]


async def forever(x):
    await asyncio.Event().wait()


async def until(condition):
    while not condition():
        await asyncio.sleep(0)


def test_steps_run_in_the_order_of_their_data_and_ensembles_nest(models):
    models.ensemble(DOUBLE_TWICE, name="inner")
    outer = models.ensemble(
        [step("sum", {"x": "b", "w": "a"}, {"y": "z"}), step("inner", {"a": "a"}, {"z": "b"})]
    )
    assert answers(outer, request(a=3)) == [{"z": 15}]


def test_branches_run_at_once(models):
    barrier = asyncio.Barrier(2)

    async def meet(x):
        await barrier.wait()
        return {"y": x}

    models.add("left", meet)
    models.add("right", meet)
    assert answers(models.ensemble(TWO_BRANCHES, outputs="lr"), request(a=1)) == [{"l": 1, "r": 1}]


def test_only_the_steps_of_the_requested_outputs_run(models):
    models.add("left", lambda x: {"y": x})
    right = models.add("right", forever)
    ensemble = models.ensemble(TWO_BRANCHES, outputs="lr")
    assert answers(ensemble, request(a=1, fields={"output_names": ("l",)})) == [{"l": 1}]
    assert not right.requests


def test_an_optional_input_may_be_left_out_and_one_tensor_may_feed_two_inputs(models):
    optional = models.ensemble([step("sum", {"x": "a", "w": "b"}, {"y": "z"})], inputs=("a", "b?"))
    assert answers(optional, request(a=1)) == [{"z": 1}]
    assert answers(optional, request(a=1, b=5)) == [{"z": 6}]
    assert answers(models.ensemble([step("sum", {"x": "a", "w": "a"}, {"y": "z"})]), request(a=4)) == [
        {"z": 8}
    ]


def test_the_id_and_parameters_reach_every_step_and_the_sequence_comes_back(models):
    ensemble = models.ensemble(DOUBLE_TWICE)
    parameters = {"sequence_id": "s", "sequence_start": True, "timeout": 9, "mood": "calm"}
    [result] = run(collect(ensemble, request(a=1, fields={"request_id": "r", "parameters": parameters})))
    assert [(seen.request_id, seen.parameters) for seen in models.find("double").requests] == [
        ("r", parameters)
    ] * 2
    assert result.parameters == {"sequence_id": "s", "sequence_start": True, "sequence_end": False}
    [plain] = run(collect(ensemble, request(a=1)))
    assert plain.parameters == {"sequence_id": 0, "sequence_start": False, "sequence_end": False}


@pytest.mark.parametrize(("outer_limit", "shape"), [(0, (1,)), (4, (1, 1))])
def test_a_batch_dimension_of_one_is_added_and_removed_between_models(models, outer_limit, shape):
    batched = models.add("batched", lambda x: {"y": x + 1}, max_batch_size=4)
    steps = [
        step("double", {"x": "a"}, {"y": "b"}),
        step("batched", {"x": "b"}, {"y": "c"}),
        step("double", {"x": "c"}, {"y": "z"}),
    ]
    [result] = run(collect(models.ensemble(steps, max_batch_size=outer_limit), request(shape, a=1)))
    assert result.outputs == (number("z", 6, shape),)
    assert batched.requests[0].inputs[0].shape == (1, 1)


def test_the_first_error_names_the_ensemble_and_cancels_the_other_branch(models):
    async def refuse(x):
        await until(lambda: right.open)
        raise HandrailError("Too odd.", ErrorCode.ALREADY_EXISTS)

    models.add("left", refuse)
    right = models.add("right", forever)
    ensemble = models.ensemble(TWO_BRANCHES, outputs="lr")
    with pytest.raises(HandrailError, match=r"^in ensemble 'chain', step 'left': Too odd\.$") as caught:
        answers(ensemble, request(a=1))
    assert caught.value.code is ErrorCode.ALREADY_EXISTS
    assert (right.most_open, right.open) == (1, 0)
    assert ensemble.statistics.failures == {FailureReason.BACKEND: 1}


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([step("mute", {"x": "a"}, {"y": "z"})], "no step returned the output 'z'"),
        (
            [step("mute", {"x": "a"}, {"y": "b"}), DOUBLE_TWICE[0]],
            "step 'double': .* missing required input.*'x'",
        ),
    ],
)
def test_a_tensor_that_a_model_leaves_out_is_an_error_and_no_hang(models, steps, cause):
    models.add("mute", lambda x: {})
    with pytest.raises(HandrailError, match=cause):
        answers(models.ensemble(steps), request(a=1))


def test_cancelling_reaches_the_running_step_and_starts_no_other(models):
    slow = models.add("slow", forever)
    ensemble = models.ensemble([step("slow", {"x": "a"}, {"y": "b"}), DOUBLE_TWICE[0]])

    async def hang_up():
        caller = asyncio.create_task(collect(ensemble, request(a=1)))
        await until(lambda: slow.open)
        assert ensemble.activity.running == 1
        caller.cancel()
        await asyncio.wait([caller])

    run(hang_up())
    assert (slow.open, models.find("double").requests, ensemble.activity.running) == (0, [], 0)
    assert ensemble.statistics.failures == {FailureReason.CANCELED: 1}


def test_statistics_count_requests_and_bad_input(models):
    ensemble = models.ensemble(DOUBLE_TWICE)
    answers(ensemble, request(a=1))
    with pytest.raises(HandrailError, match="unexpected inference input 'b'"):
        answers(ensemble, request(b=1))
    counted = ensemble.statistics
    assert (counted.success.count, counted.inference_count, counted.execution_count) == (1, 1, 1)
    assert counted.failures == {FailureReason.OTHER: 1}


def test_it_follows_its_members_versions_reloads_and_states(models):
    latest = models.ensemble(DOUBLE_TWICE)
    pinned = models.ensemble([step("double", {"x": "a"}, {"y": "z"}, model_version=1)], name="pinned")
    newer = models.add("double", lambda x: {"y": 10 * x}, version=2)
    assert answers(latest, request(a=1)) + answers(pinned, request(a=1)) == [{"z": 100}, {"z": 2}]
    assert (latest.state, run(latest.is_ready())) == (ModelState.READY, True)
    newer.state, newer.says_ready = ModelState.RESTARTING, False
    assert (latest.state, run(latest.is_ready())) == (ModelState.RESTARTING, False)
    models.put("double", [])
    assert (latest.state, run(latest.is_ready())) == (ModelState.STOPPED, False)
    with pytest.raises(HandrailError, match="step 'double': the model is not loaded") as caught:
        answers(latest, request(a=1))
    assert caught.value.code is ErrorCode.UNAVAILABLE


@pytest.mark.parametrize("count", [0, 1, 3])
def test_later_steps_run_once_for_each_response_with_the_requests_other_tensors(models, count):
    ensemble = models.ensemble([COUNT_THEN_WORK[0], step("sum", {"x": "b", "w": "a"}, {"y": "z"})])
    assert answers(ensemble, request(a=count, fields=STREAM)) == [{"z": count + n} for n in range(count)]
    assert ensemble.statistics.success.count == 1
    with pytest.raises(HandrailError, match="needs a streaming call") as caught:
        answers(ensemble, request(a=count))
    assert caught.value.code is ErrorCode.UNSUPPORTED


def test_a_stream_of_streams_keeps_its_order_and_branches_of_one_rejoin(models):
    models.ensemble([COUNT_THEN_WORK[0], step("count", {"x": "b"}, {"y": "z"})], name="inner")
    steps = [
        step("inner", {"a": "a"}, {"z": "b"}),
        step("double", {"x": "b"}, {"y": "c"}),
        step("sum", {"x": "b", "w": "c"}, {"y": "z"}),
    ]
    got = answers(models.ensemble(steps, outputs="bz"), request(a=4, fields=STREAM))
    assert got == [{"b": n, "z": 3 * n} for n in (0, 0, 1, 0, 1, 2)]


def test_two_streams_are_paired_until_the_shorter_ends(models):
    models.add("pair", lambda x, w: {"y": x + w}, inputs="xw")
    steps = [
        step("count", {"x": "a"}, {"y": "l"}),
        step("count", {"x": "b"}, {"y": "r"}),
        step("pair", {"x": "l", "w": "r"}, {"y": "z"}),
    ]
    assert answers(models.ensemble(steps, inputs="ab"), request(a=2, b=5, fields=STREAM)) == [
        {"z": 0},
        {"z": 2},
    ]


@pytest.mark.parametrize(("limit", "most_open"), [(0, 6), (2, 2)])
def test_calls_for_a_stream_overlap_up_to_the_limit_and_answer_in_order(models, limit, most_open):
    async def first_is_slowest(x):
        for _ in range(60 - 10 * x):
            await asyncio.sleep(0)
        return {"y": x}

    work = models.add("work", first_is_slowest)
    ensemble = models.ensemble(COUNT_THEN_WORK, max_inflight=limit)
    assert answers(ensemble, request(a=6, fields=STREAM)) == [{"z": n} for n in range(6)]
    assert work.most_open == most_open


def test_a_last_response_stays_the_last_through_later_steps(models):
    async def two(x):
        yield {"y": 1}
        await until(lambda: work.requests and not work.open)
        yield TensorResult((number("y", 2),))

    models.add("count", two)
    work = models.add("work", lambda x: {"y": x})
    results = run(collect(models.ensemble(COUNT_THEN_WORK), request(a=1, fields=STREAM)))
    assert [result.is_last for result in results] == [False, True]


def test_an_error_among_a_members_responses_ends_the_stream_after_those_before_it(models):
    async def faulty(x):
        yield {"y": 1}
        yield TensorFault("Lost it.", ErrorCode.NOT_FOUND)
        yield {"y": 2}

    member, seen = models.add("faulty", faulty), []
    ensemble = models.ensemble([step("faulty", {"x": "a"}, {"y": "z"})])

    async def read():
        async for result in stream(ensemble, request(a=1, fields=STREAM)):
            seen.append((numbers(result.outputs), result.is_last))

    with pytest.raises(HandrailError, match="step 'faulty': Lost it"):
        run(read())
    assert (seen, member.open) == ([({"z": 1}, False)], 0)


def test_closing_a_stream_closes_the_members(models):
    async def endless(x):
        while True:
            yield {"y": x}
            await asyncio.sleep(0)

    members = [models.add("count", endless), models.add("work", lambda x: {"y": x})]
    ensemble = models.ensemble(COUNT_THEN_WORK)

    async def read_one():
        async with aclosing(stream(ensemble, request(a=1, fields=STREAM))) as results:
            await anext(results)

    run(read_one())
    assert [(member.most_open > 0, member.open) for member in members] == [(True, 0)] * 2


def test_a_stream_that_runs_far_ahead_of_the_next_step_fails_rather_than_fill_the_memory(models):
    async def flood(x):
        while True:
            yield TensorResult((Tensor("y", "INT32", (1,), MEBIBYTE),), is_last=False)

    models.add("count", flood)
    models.add("work", forever)
    with pytest.raises(HandrailError, match="step 'count': More than 256 MiB") as caught:
        answers(models.ensemble(COUNT_THEN_WORK), request(a=1, fields=STREAM))
    assert caught.value.code is ErrorCode.UNAVAILABLE


def test_unread_streams_share_one_bound(models, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 10_000)
    ensemble = models.ensemble([step("count", {"x": "a"}, {"y": "z"})])

    async def left_unread(count):
        await anext(events := stream(ensemble, request(a=count, fields=STREAM)))
        while ensemble.activity.running:
            await asyncio.sleep(0)
        return events

    async def scenario():
        for _ in range(3):  # a caller that leaves gives its room back
            await (await left_unread(9)).aclose()
        near, far, late = [await left_unread(count) for count in (3, 7, 4)]
        with pytest.raises(HandrailError, match="and this one the most"):
            await anext(far)
        assert [len([one async for one in events]) for events in (near, late)] == [2, 3]

    run(scenario())


def test_a_request_past_the_queues_limit_is_refused(models):
    models.add("work", forever)
    ensemble = models.ensemble([step("work", {"x": "a"}, {"y": "z"})], max_waiting=2)

    async def scenario():
        admitted = [asyncio.create_task(collect(ensemble, request(a=1))) for _ in range(3)]
        with pytest.raises(HandrailError, match=r"the limit is 2 \(--max-queue\)") as refusal:
            await asyncio.create_task(collect(ensemble, request(a=1)))
        assert (refusal.value.code, ensemble.activity.running) == (ErrorCode.OVERLOADED, 3)
        for task in admitted:
            task.cancel()
        await asyncio.wait(admitted)

    run(scenario())


def test_a_failed_runs_tensors_are_freed_without_the_collector(models):
    def refuse(x):
        raise HandrailError("No.")

    member = models.add("double", refuse)
    ensemble = models.ensemble(DOUBLE_TWICE)

    async def fail():
        data = memoryview(bytes(4))
        with suppress(HandrailError):
            await collect(ensemble, TensorRequest((Tensor("a", "INT32", (1,), data),)))
        member.requests.clear()
        return weakref.ref(data)

    gc.disable()
    try:
        assert run(fail())() is None
    finally:
        gc.enable()
