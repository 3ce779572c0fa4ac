"""`sequence_batching`: the requests of a sequence run on one instance, in order, and one in a batch at most.

A sequence holds a slot of its instance from its first request to its last. The model keeps the state, so a
sequence that has begun to run never moves: it ends with its instance's process.
"""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import TensorRequest
from handrail.core.signature import SEQUENCE_SLOT
from handrail.core.specs import TORCH_BACKEND
from handrail.schemas.model_config import Config
from handrail.supervisor.calls import OpenCall
from handrail.supervisor.scheduler import RequestScheduler
from handrail.timing.progress import Progress
from handrail.triton.scheduling.batches import Batcher, BatchRules, Candidate, read_batch_rules
from handrail.triton.scheduling.clock import Clock, Timer
from handrail.triton.scheduling.controls import ControlInputs, SequenceId


@dataclass(slots=True, eq=False)
class OpenSequence:
    """A client may start again under an id before the earlier requests have run. Each start opens a round."""

    id: SequenceId
    scope: str | None = None  # of the API key that began it
    waiting: deque[Candidate] = field(default_factory=deque)
    rounds: dict[int, int] = field(default_factory=dict)  # of its waiting and running calls, by call id
    newest_round: int = 0
    running_round: int = 0  # the one whose state the model has
    is_open: bool = True  # the newest round can take more requests
    place: tuple[int, int] | None = None  # rank and slot
    idle_timer: Timer | None = None


class SequenceScheduler(RequestScheduler):
    def __init__(self, config: Config, clock: Clock) -> None:
        block = config["sequence_batching"]
        self._name = config["name"]
        self._slot_count, rules = _read_strategy(block, config["max_batch_size"])
        self._batcher = Batcher(rules, config, clock)
        self._controls = ControlInputs(config)
        self._is_direct = "oldest" not in block
        self._has_implicit_state = bool(block["state"])
        # A TorchScript module that keeps its own state has it by row, whichever controls it is given.
        keeps_rows = config["backend"] == TORCH_BACKEND and not self._has_implicit_state
        self._fills_empty_slots = keeps_rows or self._controls.identifies_by_position
        self._idle_ns = 1000 * block["max_sequence_idle_microseconds"]
        self._clock = clock
        self._sequences: dict[SequenceId, OpenSequence] = {}
        self._backlog: OrderedDict[SequenceId, OpenSequence] = OrderedDict()  # those that have no slot
        self._slots: dict[int, dict[int, OpenSequence]] = {}  # by rank, if a process fills it; then by slot
        self._blank_ids = itertools.count(-1, -1)

    def add(self, call: OpenCall) -> None:
        sequence_id = self._check(call)
        call.request = self._controls.attach(request_of(call), sequence_id)
        if (sequence := self._sequences.get(sequence_id)) is None:
            sequence = OpenSequence(sequence_id, call.scope)
            self._sequences[sequence_id] = self._backlog[sequence_id] = sequence
            self._fill_slots()
        if sequence.idle_timer:
            sequence.idle_timer.cancel()
        sequence.is_open = not _flag(call, "sequence_end")
        sequence.newest_round += _flag(call, "sequence_start")
        sequence.rounds[call.id] = sequence.newest_round
        sequence.waiting.append(self._batcher.describe(call))

    def remove(self, call: OpenCall) -> None:
        sequence = self._sequences.get(id_of(call))
        if sequence is None or call.id not in sequence.rounds:
            return
        if call.is_answered:
            del sequence.rounds[call.id]
        else:
            cause = "one of its requests was cancelled"
            _end_round(sequence, sequence.rounds[call.id], cause, ErrorCode.CANCELLED)
        self._settle(sequence)

    def take(self, rank: int) -> Sequence[OpenCall]:
        if rank not in self._slots:
            self._slots[rank] = {}
            self._fill_slots()
        heads = [sequence.waiting[0] for sequence in self._slots[rank].values() if self._is_due(sequence)]
        heads.sort(key=lambda head: (head.call.progress.arrived_ns, head.call.id))
        calls = self._batcher.choose(heads)
        by_slot = {self._advance(self._sequences[id_of(call)]): call for call in calls}
        for slot, call in by_slot.items() if self._has_implicit_state else ():
            request = request_of(call)
            call.request = replace(request, parameters={**request.parameters, SEQUENCE_SLOT: slot})
        if not (calls and self._is_direct):
            return calls
        if self._fills_empty_slots:
            return [by_slot.get(slot) or self._blank_like(calls[0]) for slot in range(max(by_slot) + 1)]
        return [by_slot[slot] for slot in sorted(by_slot)]

    def reset_rank(self, rank: int) -> None:
        displaced = list(self._slots.pop(rank, {}).values())
        for sequence in reversed(displaced):
            sequence.place, self._backlog[sequence.id] = None, sequence
            self._backlog.move_to_end(sequence.id, last=False)
        cause = "the model instance that held its state was replaced"
        for sequence in displaced:
            _end_round(sequence, sequence.running_round, cause, ErrorCode.INTERNAL)
            self._settle(sequence)
        self._fill_slots()

    def rank_of(self, call: OpenCall) -> int | None:
        sequence = self._sequences.get(id_of(call))
        return sequence.place[0] if sequence and sequence.place else None

    @property
    def open_sequences(self) -> Collection[SequenceId]:
        return self._sequences.keys()

    def sequence_of(self, call: OpenCall) -> SequenceId | None:
        return id_of(call) or None

    def _is_due(self, sequence: OpenSequence) -> bool:
        return bool(sequence.waiting)

    def _check(self, call: OpenCall) -> SequenceId:
        if not (sequence_id := id_of(call)):
            raise HandrailError(
                f"inference request to model '{self._name}' must specify a non-zero or non-empty "
                "correlation ID, as its sequence_id."
            )
        if call.progress.rows != 1:
            raise HandrailError(
                f"inference request to model '{self._name}' must specify batch-size 1 "
                f"due to requirements of sequence batcher, not {call.progress.rows}."
            )
        sequence = self._sequences.get(sequence_id)
        if sequence and call.scope and sequence.scope not in (None, call.scope):
            raise HandrailError(
                f"The sequence {sequence_id!r} of '{self._name}' is in use by another API key."
            )
        if not (_flag(call, "sequence_start") or (sequence and sequence.is_open)):
            raise HandrailError(
                f"inference request for sequence {sequence_id} to model '{self._name}' must specify the "
                "START flag on the first request of the sequence. It needs sequence_start: it never "
                "started, or it has ended, idled too long, been cancelled, or lost its state in a restart."
            )
        return sequence_id

    def _fill_slots(self) -> None:
        while self._backlog and self._slots:
            rank, taken = min(self._slots.items(), key=lambda item: len(item[1]))
            if len(taken) == self._slot_count:
                return
            slot = next(slot for slot in itertools.count() if slot not in taken)
            _, sequence = self._backlog.popitem(last=False)
            taken[slot], sequence.place = sequence, (rank, slot)

    def _advance(self, sequence: OpenSequence) -> int:
        """Its first waiting request is about to run. Returns its slot."""
        assert sequence.place
        _, slot = sequence.place
        sequence.running_round = sequence.rounds[sequence.waiting.popleft().call.id]
        self._settle(sequence)
        return slot

    def _settle(self, sequence: OpenSequence) -> None:
        if not (sequence.waiting or sequence.is_open):
            self._drop(sequence)
        elif not sequence.rounds:
            due_ns = self._clock.now_ns() + self._idle_ns
            sequence.idle_timer = self._clock.call_at(due_ns, partial(self._drop, sequence))

    def _drop(self, sequence: OpenSequence) -> None:
        del self._sequences[sequence.id]
        self._backlog.pop(sequence.id, None)
        if sequence.idle_timer:
            sequence.idle_timer.cancel()
        if sequence.place:
            rank, slot = sequence.place
            del self._slots[rank][slot]
            self._fill_slots()

    def _blank_like(self, call: OpenCall) -> OpenCall:
        request = self._controls.blank_like(request_of(call))
        return OpenCall(next(self._blank_ids), request, Progress(rows=0), is_answered=True, has_ended=True)


def _end_round(sequence: OpenSequence, number: int, cause: str, code: ErrorCode) -> None:
    for call in (candidate.call for candidate in sequence.waiting):
        if sequence.rounds[call.id] == number:
            call.end(HandrailError(f"The sequence {sequence.id!r} has ended: {cause}.", code))
    sequence.rounds = {call_id: other for call_id, other in sequence.rounds.items() if other != number}
    sequence.waiting = deque(each for each in sequence.waiting if each.call.id in sequence.rounds)
    sequence.is_open &= number != sequence.newest_round


def _read_strategy(block: Config, max_batch_size: int) -> tuple[int, BatchRules]:
    """The slots of each instance, and the rules for its batches."""
    max_rows = max(max_batch_size, 1)
    if (oldest := block.get("oldest")) is not None:
        if oldest["max_candidate_sequences"] < 0:
            raise HandrailError("max_candidate_sequences must not be negative")
        return oldest["max_candidate_sequences"] or max_rows, read_batch_rules(oldest, max_batch_size)
    direct = block.get("direct", {})
    if not 0 <= (utilization := direct.get("minimum_slot_utilization", 0)) <= 1:
        raise HandrailError("minimum_slot_utilization must be from 0 to 1")
    enough_rows = math.ceil(round(utilization * max_rows, 4))  # it is a float32: 0.1 is a little over a tenth
    delay_ns = 1000 * direct.get("max_queue_delay_microseconds", 0)
    return max_rows, BatchRules(max_rows, enough_rows, delay_ns=delay_ns)


def request_of(call: OpenCall) -> TensorRequest:
    assert isinstance(call.request, TensorRequest)
    return call.request


def id_of(call: OpenCall) -> SequenceId:
    sequence_id = request_of(call).parameters.get("sequence_id", 0)
    assert isinstance(sequence_id, SequenceId)
    return sequence_id


def _flag(call: OpenCall, name: str) -> bool:
    return bool(request_of(call).parameters.get(name))
