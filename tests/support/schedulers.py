"""Triton's schedulers on a clock that moves only when told, with no workers."""

import itertools
import json
from dataclasses import dataclass

from handrail.core.events import Reply
from handrail.core.requests import TensorRequest
from handrail.core.tensors import zeros
from handrail.schemas.model_config import parse_config
from handrail.supervisor.calls import OpenCall
from handrail.timing.progress import Progress
from handrail.triton.scheduling import scheduler_for


@dataclass
class FakeTimer:
    due_ns: int
    callback: object
    is_set: bool = True

    def cancel(self):
        self.is_set = False


class FakeClock:
    def __init__(self, dispatch):
        self._dispatch = dispatch
        self._now_ns = 0
        self.timers = []

    def now_ns(self):
        return self._now_ns

    def call_at(self, due_ns, callback):
        self.timers.append(timer := FakeTimer(due_ns, callback))
        return timer

    def advance(self, microseconds):
        self._now_ns += 1000 * microseconds
        for timer in sorted(self.timers, key=lambda timer: timer.due_ns):
            if timer.is_set and timer.due_ns <= self._now_ns:
                timer.cancel()
                timer.callback()
                self._dispatch()
        self.timers = [timer for timer in self.timers if timer.is_set]


class Bench:
    """Plays the supervisor. Calls are numbered from 0."""

    def __init__(self, max_batch_size=4, ragged=False, **blocks):
        inputs = [{"name": "X", "allow_ragged_batch": ragged}, {"name": "R", "optional": True}]
        config = parse_config(json.dumps({"max_batch_size": max_batch_size, "input": inputs, **blocks}), "m")
        self.clock = FakeClock(self._wake)
        self.wakes = 0
        self.calls, self._errors = {}, {}
        self.scheduler = scheduler_for(config, self.clock)
        self._ids = itertools.count()

    def add(self, rows=1, width=1, names="X", scope="", **parameters):
        inputs = tuple(zeros(name, "INT32", (rows, width)) for name in names)
        request, progress = TensorRequest(inputs, parameters=parameters), Progress(rows, self.clock.now_ns())
        call = OpenCall(next(self._ids), request, progress, scope, object(), self._note_end)
        self.scheduler.add(call)
        self.calls[call.id] = call
        return call.id

    def take(self, rank=0):
        return [call.id for call in self.scheduler.take(rank)]

    def run(self, rank=0):
        """Take a batch, and answer it."""
        for call_id in (batch := self.take(rank)):
            self.calls[call_id].deliver(Reply(call_id, None, final=True))
            self.close(call_id)
        return batch

    def run_all(self, rank=0):
        return list(iter(lambda: self.run(rank), []))

    def close(self, call_id):
        self.calls[call_id].end()
        self.scheduler.remove(self.calls[call_id])

    def error_of(self, call_id):
        """Of a call that has ended."""
        return self._errors[call_id]

    def _note_end(self, call, error):
        self._errors[call.id] = error

    def _wake(self):
        self.wakes += 1
