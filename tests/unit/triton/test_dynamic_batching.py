import random

import pytest

from handrail.core.errors import ErrorCode, HandrailError
from tests.support.schedulers import Bench


def batching(max_batch_size=4, ragged=False, **block):
    return Bench(max_batch_size, ragged, dynamic_batching=block)


def add_all(bench, name, values):
    for value in values:
        bench.add(**{name: value})
    return bench


@pytest.mark.parametrize("bench", [Bench(), batching(max_batch_size=0, max_queue_delay_microseconds=500)])
def test_nothing_is_grouped_or_delayed_without_both_the_block_and_a_batch_dimension(bench):
    assert add_all(bench, "rows", [1, 1, 1]).run_all() == [[0], [1], [2]]


def test_the_limit_counts_rows_and_splits_no_request():
    assert add_all(batching(), "rows", [3, 2, 2, 1]).run_all() == [[0], [1, 2], [3]]


def test_another_shape_closes_a_batch_unless_the_input_is_ragged():
    assert add_all(batching(), "width", [1, 1, 2, 1]).run_all() == [[0, 1], [2], [3]]
    assert add_all(batching(ragged=True), "width", [1, 1, 2, 1]).run_all() == [[0, 1, 2, 3]]


def test_another_set_of_inputs_closes_a_batch_and_another_order_does_not():
    assert add_all(batching(ragged=True), "names", ["X", "XR", "RX", "X"]).run_all() == [[0], [1, 2], [3]]


def test_a_batch_waits_for_the_delay_of_its_oldest_request():
    bench = batching(max_queue_delay_microseconds=100)
    bench.add()
    assert bench.run() == []
    bench.clock.advance(99)
    bench.add()
    assert (bench.run(), bench.wakes) == ([], 0)
    bench.clock.advance(1)
    assert (bench.run(), bench.wakes) == ([0, 1], 1)


@pytest.mark.parametrize(("name", "values"), [("rows", [2, 2]), ("rows", [2, 1, 2]), ("width", [1, 1, 2])])
def test_a_batch_that_cannot_grow_does_not_wait(name, values):
    assert add_all(batching(max_queue_delay_microseconds=100), name, values).run_all() == [[0, 1]]


def test_the_largest_preferred_size_in_reach_leaves_at_once():
    bench = batching(8, preferred_batch_size=[2, 4], max_queue_delay_microseconds=100)
    assert add_all(bench, "rows", [1] * 7).run_all() == [[0, 1, 2, 3], [4, 5]]
    bench.add(rows=4)
    assert bench.run_all() == [[6, 7]]  # it has passed the largest


def test_an_overdue_batch_takes_all_that_fits():
    bench = add_all(batching(preferred_batch_size=[2], max_queue_delay_microseconds=100), "rows", [1] * 3)
    bench.clock.advance(100)
    assert bench.run_all() == [[0, 1, 2]]


def test_a_cancelled_request_leaves_the_queue_and_takes_its_delay_along():
    bench = batching(max_queue_delay_microseconds=100)
    bench.add()
    bench.run()
    bench.clock.advance(60)
    bench.add()
    bench.close(0)
    bench.clock.advance(40)
    assert bench.run() == []
    bench.clock.advance(60)
    assert (bench.run(), bench.wakes) == ([1], 2)


def test_a_full_queue_turns_requests_away_until_it_has_room():
    bench = add_all(batching(1, default_queue_policy={"max_queue_size": 2}), "rows", [1, 1])
    with pytest.raises(HandrailError, match=r"Exceeds maximum queue size.* 2") as caught:
        bench.add()
    assert caught.value.code is ErrorCode.UNAVAILABLE
    bench.run()
    bench.add()
    assert bench.run_all() == [[1], [3]]


def test_a_timeout_covers_only_the_wait():
    bench = add_all(batching(1, default_queue_policy={"default_timeout_microseconds": 50}), "rows", [1, 1])
    assert bench.take() == [0]
    bench.clock.advance(50)
    assert not bench.calls[0].has_ended
    assert bench.error_of(1).code is ErrorCode.UNAVAILABLE
    assert bench.run() == []


@pytest.mark.parametrize(
    ("default", "allows", "own", "due"),
    [(50, False, 10, 50), (50, True, 10, 10), (50, True, 90, 50), (0, True, 10, 10), (50, True, 0, 50)],
)
def test_a_request_may_shorten_the_timeout_if_allowed(default, allows, own, due):
    bench = batching(
        default_queue_policy={"default_timeout_microseconds": default, "allow_timeout_override": allows}
    )
    bench.add(timeout=own)
    bench.clock.advance(due - 1)
    assert not bench.calls[0].has_ended
    bench.clock.advance(1)
    assert "timeout expired" in bench.error_of(0).message


def test_a_delayed_request_goes_behind_the_timely_ones():
    bench = batching(1, default_queue_policy={"default_timeout_microseconds": 50, "timeout_action": "DELAY"})
    bench.add()
    bench.clock.advance(50)
    bench.add()
    assert bench.run_all() == [[1], [0]]


def test_urgent_levels_go_first_and_each_has_its_own_policy():
    policies = {"1": {"max_queue_size": 1}}
    bench = batching(1, priority_levels=3, default_priority_level=2, priority_queue_policy=policies)
    add_all(bench, "priority", [3, 0, 1, 99, 2])
    with pytest.raises(HandrailError, match="maximum queue size"):
        bench.add(priority=1)
    assert bench.run_all() == [[2], [1], [3], [4], [0]]


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ({"preferred_batch_size": [5]}, "preferred_batch_size"),
        ({"preferred_batch_size": [0]}, "preferred_batch_size"),
        ({"priority_levels": 2}, "default_priority_level"),
        ({"priority_queue_policy": {"1": {}}}, "priority_queue_policy"),
    ],
)
def test_options_that_contradict_each_other_are_named(block, cause):
    with pytest.raises(HandrailError, match=cause):
        batching(**block)


@pytest.mark.parametrize("seed", range(20))
def test_no_request_is_lost_repeated_or_overtaken(seed):
    chance = random.Random(seed)
    bench = batching(
        preferred_batch_size=chance.sample([1, 2, 3, 4], chance.randint(0, 2)),
        max_queue_delay_microseconds=chance.choice([0, 30]),
        default_queue_policy={"default_timeout_microseconds": chance.choice([0, 60])},
    )
    batches, cancelled = [], set()
    for _ in range(300):
        waiting = [call.id for call in bench.calls.values() if not call.has_ended]
        match chance.choice(["add", "add", "add", "run", "wait", "cancel"]):
            case "add":
                bench.add(chance.choice([1, 1, 1, 2, 4]), chance.choice([1, 1, 1, 2]))
            case "run":
                batches.append(bench.run(chance.randrange(2)))
            case "wait":
                bench.clock.advance(chance.randrange(20))
            case "cancel" if waiting:
                cancelled.add(call_id := chance.choice(waiting))
                bench.close(call_id)
    bench.clock.advance(30)
    batches += bench.run_all()
    expired = {call_id for call_id in bench.calls if bench.error_of(call_id)}
    assert [each for batch in batches for each in batch] == sorted(bench.calls.keys() - cancelled - expired)
    for batch in batches:
        shapes = [bench.calls[call_id].request.inputs[0].shape for call_id in batch]
        assert sum(rows for rows, _ in shapes) <= 4
        assert len({width for _, width in shapes}) <= 1
    assert not any(timer.is_set for timer in bench.clock.timers)
