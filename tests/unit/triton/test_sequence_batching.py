import random
import struct

import pytest

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.tensors import unpack_strings
from tests.support.schedulers import Bench


def sequences(max_batch_size=2, **block):
    return Bench(max_batch_size, sequence_batching={"max_sequence_idle_microseconds": 100, **block})


def send(bench, script):
    """In "a< a a> b<>", the letter is the id, and the marks are its start and its end."""
    for word in script.split():
        bench.add(sequence_id=word[0], sequence_start="<" in word, sequence_end=">" in word)
    return bench


def control(kind, **fields):
    return {"name": kind, "control": [{"kind": f"CONTROL_SEQUENCE_{kind}", **fields}]}


@pytest.mark.parametrize(
    ("request_fields", "cause"),
    [
        ({"sequence_start": True}, "non-zero or non-empty correlation ID"),
        ({"sequence_id": "", "sequence_start": True}, "non-zero or non-empty correlation ID"),
        ({"sequence_id": "b"}, "needs sequence_start"),
        ({"sequence_id": "a"}, "needs sequence_start"),
        ({"sequence_id": "b", "sequence_start": True, "rows": 2}, "batch-size 1"),
    ],
)
def test_a_request_outside_any_open_sequence_is_invalid(request_fields, cause):
    bench = send(sequences(), "a< a>")
    with pytest.raises(HandrailError, match=cause) as caught:
        bench.add(**request_fields)
    assert caught.value.code is ErrorCode.INVALID
    assert bench.run_all() == [[0], [1]]


def test_a_batch_has_one_request_of_a_sequence_and_further_sequences_wait_for_a_slot():
    bench = send(sequences(), "a< a b< c< a> b c")
    assert bench.run_all() == [[0, 2], [1, 5], [4], [3], [6]]


def test_sequences_spread_over_instances_and_stay_there():
    bench = sequences()
    assert bench.run(0) == bench.run(1) == []
    send(bench, "a< b< b a")
    assert (bench.run_all(1), bench.run_all(0)) == ([[1], [2]], [[0], [3]])


def test_oldest_has_more_candidates_than_fit_a_batch():
    bench = send(sequences(oldest={"max_candidate_sequences": 3}), "a< a b< c< d< b")
    assert bench.run_all() == [[0, 2], [1, 3], [5]]


@pytest.mark.parametrize(
    "strategy",
    [
        {"oldest": {"max_candidate_sequences": 2, "max_queue_delay_microseconds": 20}},
        {"direct": {"minimum_slot_utilization": 1, "max_queue_delay_microseconds": 20}},
    ],
)
def test_a_batch_waits_for_company_until_its_delay_is_over(strategy):
    bench = send(sequences(**strategy), "a<")
    assert bench.run() == []
    assert send(bench, "b< a").run_all() == [[0, 1]]
    bench.clock.advance(20)
    assert (bench.wakes, bench.run()) == (1, [2])


def test_idle_time_counts_from_the_last_answer_and_frees_the_slot():
    bench = send(sequences(1), "a< b<")
    bench.clock.advance(500)
    assert bench.run_all() == [[0]]
    bench.clock.advance(99)
    assert send(bench, "a").run_all() == [[2]]
    bench.clock.advance(99)
    assert bench.run() == []
    bench.clock.advance(1)
    assert (bench.wakes, bench.run()) == (1, [1])
    with pytest.raises(HandrailError, match="idled too long"):
        send(bench, "a")


def test_a_cancellation_ends_its_sequence_and_not_one_before_or_after_it_under_that_id():
    bench = send(sequences(1), "a< a> a< a a a< a> b<")
    bench.close(3)
    assert [bench.error_of(call_id).code for call_id in (2, 4)] == [ErrorCode.CANCELLED] * 2
    assert bench.run_all() == [[0], [1], [5], [6], [7]]


def test_a_death_ends_the_sequences_that_had_state_there_and_moves_the_others():
    bench = sequences()
    assert send(bench, "a< a").run(0) == [0]
    send(bench, "b< b")
    bench.scheduler.reset_rank(0)
    assert "held its state was replaced" in bench.error_of(1).message
    with pytest.raises(HandrailError, match="lost its state"):
        send(bench, "a")
    assert bench.run_all(1) == [[2], [3]]


@pytest.mark.parametrize(("max_batch_size", "shape"), [(0, (1,)), (2, (1, 1))])
def test_control_inputs_have_the_configured_values(max_batch_size, shape):
    controls = [
        control("START", fp32_false_true=[0.5, 2]),
        control("END", bool_false_true=[False, True]),
        control("READY", int32_false_true=[7, 9]),
        control("CORRID", data_type="TYPE_STRING"),
    ]
    bench = send(sequences(max_batch_size, control_input=controls), "a< a>")
    for call, start, end in [(bench.calls[0], 2, b"\0"), (bench.calls[1], 0.5, b"\1")]:
        ready, identity, ending, starting, _ = call.request.inputs
        assert {each.shape for each in (ready, identity, ending, starting)} == {shape}
        assert (ready.data, ending.data, starting.data) == (
            struct.pack("<i", 9),
            end,
            struct.pack("<f", start),
        )
        assert unpack_strings(identity) == [b"a"]


@pytest.mark.parametrize("sequence_id", ["a", 2**31])
def test_an_id_that_the_control_cannot_hold_is_invalid(sequence_id):
    bench = sequences(control_input=[control("CORRID", data_type="TYPE_INT32")])
    with pytest.raises(HandrailError, match="does not fit the model's INT32"):
        bench.add(sequence_id=sequence_id, sequence_start=True)
    assert bench.run() == []


def test_a_model_with_no_ids_finds_each_sequence_at_the_position_of_its_slot():
    bench = send(sequences(control_input=[control("READY", bool_false_true=[False, True])]), "a< b<")
    bench.run()
    blank, real = send(bench, "b").scheduler.take(0)
    assert real.id == 2
    assert [each.data for each in blank.request.inputs] == [b"\0", bytes(4)]
    assert blank.request.parameters == {}


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ({"control_input": [control("START")]}, "needs two values"),
        ({"control_input": [control("CORRID", data_type="TYPE_FP32")]}, "needs a data_type"),
        ({"control_input": [{"name": "A"}]}, "exactly one control"),
        ({"control_input": [control("END") | {"name": "X"}]}, "no other input has"),
        ({"control_input": [control("END"), control("END") | {"name": "B"}]}, "two control inputs"),
        ({"direct": {"minimum_slot_utilization": 2}}, "minimum_slot_utilization"),
        ({"oldest": {"max_candidate_sequences": -1}}, "max_candidate_sequences"),
    ],
)
def test_a_wrong_option_is_named(block, cause):
    with pytest.raises(HandrailError, match=cause):
        sequences(**block)


class Processes:
    """Holds the state that a model would, and checks that each request finds that of the one before."""

    def __init__(self, bench):
        self.bench = bench
        self.previous = {}  # call id -> that of the request before it
        self.states = [{}, {}]
        self.ran = []

    def run(self, rank):
        batch = self.bench.run(rank)
        parameters = [self.bench.calls[call_id].request.parameters for call_id in batch]
        assert len({given["sequence_id"] for given in parameters}) == len(batch) <= 2
        for call_id, given in zip(batch, parameters, strict=True):
            assert (
                given["sequence_start"] or self.states[rank][given["sequence_id"]] == self.previous[call_id]
            )
            self.states[rank][given["sequence_id"]] = call_id
        self.ran += batch


@pytest.mark.parametrize("strategy", [{}, {"oldest": {"max_candidate_sequences": 3}}])
@pytest.mark.parametrize("seed", range(10))
def test_every_request_runs_once_on_its_own_state_or_fails(seed, strategy):
    chance, bench = random.Random(seed), sequences(**strategy)
    processes, last, cancelled = Processes(bench), {}, set()
    for _ in range(500):
        name, rank = chance.choice("abcdefgh"), chance.randrange(2)
        waiting = [call.id for call in bench.calls.values() if not call.has_ended]
        match chance.choices(["send", "run", "wait", "cancel", "die"], [20, 12, 4, 1, 1])[0]:
            case "send":
                try:
                    send(bench, name + chance.choice(["<", "<>", ">", "", "", "", ""]))
                except HandrailError:
                    continue
                processes.previous[max(bench.calls)], last[name] = last.get(name), max(bench.calls)
            case "run":
                processes.run(rank)
            case "wait":
                bench.clock.advance(chance.randrange(40))
            case "cancel" if waiting:
                cancelled.add(call_id := chance.choice(waiting))
                bench.close(call_id)
            case "die":
                bench.scheduler.reset_rank(rank)
                processes.states[rank].clear()
    for _ in bench.calls:
        processes.run(0)
        processes.run(1)
        bench.clock.advance(100)
    failed = {call_id for call_id in bench.calls if bench.error_of(call_id)}
    assert sorted(processes.ran) == sorted(bench.calls.keys() - cancelled - failed)
    assert len(processes.ran) > len(bench.calls) / 2
    assert not any(timer.is_set for timer in bench.clock.timers)


@pytest.mark.parametrize("starts", [False, True])
def test_only_the_api_key_that_began_a_sequence_reaches_it(starts):
    bench = sequences()
    bench.add(scope="mine", sequence_id="a", sequence_start=True)
    with pytest.raises(HandrailError, match="another API key"):
        bench.add(scope="theirs", sequence_id="a", sequence_start=starts)
    bench.add(scope="mine", sequence_id="a", sequence_end=True)
    assert bench.run_all() == [[0], [2]]
    bench.add(scope="theirs", sequence_id="a", sequence_start=True)


def test_a_waiting_request_is_bound_to_the_rank_of_its_sequence():
    bench = sequences(max_batch_size=1)
    bench.take(rank=1)
    send(bench, "a< b<")
    assert [bench.scheduler.rank_of(call) for call in bench.calls.values()] == [1, None]


def test_iterative_sequences_take_turns_when_a_batch_cannot_hold_them_all():
    bench = sequences(max_batch_size=1, iterative_sequence=True, oldest={"max_candidate_sequences": 2})
    send(bench, "a b")
    stepped = ""
    for _ in range(6):
        (call,) = bench.scheduler.take(0)
        stepped += call.request.parameters["sequence_id"]
        bench.clock.advance(1)
        bench.scheduler.release(stepped[-1], runs_again=True)
    assert stepped == "ababab"
