"""`iterative_sequence`: each request is a sequence of its own, which runs again while the model asks for it.

The request's own call stays open for all its responses. Each later step is a call that nobody waits for,
and only the model's release frees the slot, so a cancelled request is still seen by the model once more.
"""

import itertools
from dataclasses import replace

from handrail.core.requests import TensorRequest
from handrail.schemas.model_config import Config
from handrail.supervisor.calls import OpenCall
from handrail.timing.progress import Progress
from handrail.triton.scheduling.clock import Clock
from handrail.triton.scheduling.controls import SequenceId
from handrail.triton.scheduling.sequences import OpenSequence, SequenceScheduler, id_of, request_of

_FIRST_OWN_ID = 2**30  # far from the ids that clients choose, and still an INT32


class IterativeScheduler(SequenceScheduler):
    def __init__(self, config: Config, clock: Clock) -> None:
        super().__init__(config, clock)
        self._own_ids = itertools.count()
        self._running: dict[SequenceId, OpenCall] = {}  # the first call of each sequence that has begun
        self._in_step: set[SequenceId] = set()  # those of them that the model has not released

    def add(self, call: OpenCall) -> None:
        sequence_id = id_of(call) or _FIRST_OWN_ID + next(self._own_ids) % _FIRST_OWN_ID
        call.request = _as_step(request_of(call), sequence_id, is_first=True)
        super().add(call)

    def remove(self, call: OpenCall) -> None:
        if not call.progress.execution:
            super().remove(call)

    def reset_rank(self, rank: int) -> None:
        for sequence in self._slots.get(rank, {}).values():
            self._forget(sequence.id)
        super().reset_rank(rank)

    def release(self, sequence_id: SequenceId, *, runs_again: bool) -> None:
        if (first := self._running.get(sequence_id)) is None:
            return
        self._in_step.discard(sequence_id)
        sequence = self._sequences[sequence_id]
        number = sequence.running_round
        sequence.rounds = {call_id: other for call_id, other in sequence.rounds.items() if other != number}
        if runs_again:
            request = _as_step(self._controls.detach(request_of(first)), sequence_id, is_first=False)
            request = self._controls.attach(request, sequence_id)
            progress = Progress(arrived_ns=self._clock.now_ns())
            step = OpenCall(
                next(self._blank_ids), request, progress, first.scope, is_answered=True, has_ended=True
            )
            sequence.rounds[step.id] = number
            sequence.waiting.appendleft(self._batcher.describe(step))
        else:
            self._forget(sequence_id)
            sequence.is_open &= number != sequence.newest_round
            self._settle(sequence)

    def _forget(self, sequence_id: SequenceId) -> None:
        self._running.pop(sequence_id, None)
        self._in_step.discard(sequence_id)

    def _is_due(self, sequence: OpenSequence) -> bool:
        return sequence.id not in self._in_step and super()._is_due(sequence)

    def _advance(self, sequence: OpenSequence) -> int:
        self._in_step.add(sequence.id)
        self._running.setdefault(sequence.id, sequence.waiting[0].call)
        return super()._advance(sequence)

    def _settle(self, sequence: OpenSequence) -> None:
        if sequence.id not in self._running:
            super()._settle(sequence)


def _as_step(request: TensorRequest, sequence_id: SequenceId, *, is_first: bool) -> TensorRequest:
    fields = {"sequence_id": sequence_id, "sequence_start": is_first, "sequence_end": False}
    return replace(request, parameters=request.parameters | fields)
