"""Calls that overlap, or lie inside each other, as one request's phases and tokens."""

from itertools import accumulate, pairwise

from hypothesis import given
from hypothesis import strategies as st

from handrail.core.phases import Phase, TokenCounts
from handrail.timing.progress import Progress, count_tokens, critical_path
from handrail.timing.record import RequestRecord

NOW_NS = 1000


@st.composite
def calls(draw, depth=1):
    arrived_ns, *times, ended_ns = accumulate(draw(st.lists(st.integers(1, 30), min_size=2, max_size=6)))
    marks = [(draw(st.sampled_from(Phase)), at_ns) for at_ns in times]
    inner = draw(st.lists(calls(depth - 1), max_size=2)) if depth else None
    return Progress(arrived_ns=arrived_ns, marks=marks, ended_ns=ended_ns * draw(st.booleans()), inner=inner)


@given(st.lists(calls(), max_size=4))
def test_every_moment_in_which_a_call_was_open_is_counted_once(calls):
    path = critical_path(calls, NOW_NS)
    assert all(earlier.end_ns <= later.start_ns for later, earlier in pairwise(path))
    counted = {at for one in path for at in range(one.start_ns, one.end_ns)}
    assert counted == {at for call in calls for at in range(call.arrived_ns, call.ended_ns or NOW_NS)}


def test_the_call_that_ended_last_tells_why_the_answer_was_late():
    quick = Progress(arrived_ns=1, marks=[(Phase.DECODE, 2)], ended_ns=50)
    slow = Progress(arrived_ns=3, marks=[(Phase.DECODE, 90)], ended_ns=99)
    path = [one[:3] for one in reversed(critical_path([slow, quick], NOW_NS))]
    assert path == [("queue", 1, 2), ("decode", 2, 3), ("queue", 3, 90), ("decode", 90, 99)]


def test_the_choices_of_one_prompt_count_it_once():
    choices = [Progress(tokens=TokenCounts(40, cached, 5), group="a") for cached in (0, 32)]
    assert count_tokens([*choices, Progress(tokens=TokenCounts(7, 0, 1))]) == TokenCounts(47, 0, 11)


def test_a_request_that_makes_endless_calls_keeps_few_and_all_their_tokens():
    record = RequestRecord()
    for _ in range(10_000):
        record.add("inner", call := Progress(tokens=TokenCounts(1, 0, 2)))
        call.end()
    record.measure()
    assert (len(record.calls) <= 2048, record.tokens) == (True, TokenCounts(10_000, 0, 20_000))
