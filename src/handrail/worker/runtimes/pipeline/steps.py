"""Packs the sequences of all open calls into an encoder's steps.

Two steps may run at once, each on half of the threads. With one, the cores would be idle while it is prepared
and answered, and while its longest sequence ends.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Any

import torch

from handrail.core.errors import cancelled_error
from handrail.core.owner import Owner
from handrail.core.phases import Phase
from handrail.core.runtime import Call
from handrail.engine.encoders.layout import sharing_threads
from handrail.engine.shares import ReadingTurns

# A result for each sequence. Sequences are computed together if theirs are equal.
Compute = Callable[[list[Any]], Iterable[Any]]

# A newcomer waits for a step that is running, so a step is as short as the kernels' speed allows.
_STEP_NS = 10**8
_MIN_STEP_TOKENS, _MAX_STEP_TOKENS = 256, 2048


@dataclass(slots=True, eq=False)
class _Job:
    call: Call
    owner: Owner
    compute: Compute
    sequences: Sequence[Any]
    sizes: Sequence[int]  # in tokens
    tokens_left: int  # of the sequences that no step has taken
    queued_ns: int | None  # if it had to wait, and until its call has said so
    taken: int = 0
    results: dict[int, Any] = field(default_factory=dict)
    has_ended: bool = False
    future: Future[list[Any]] = field(default_factory=Future)


_Step = dict[_Job, range]


class StepLoop:
    """Any thread may use it. A future's callbacks run on the thread of its last step."""

    def __init__(self, threads: int) -> None:
        self._streams = min(threads, 2)
        self._torch_threads = threads // self._streams  # for the work around the layers
        self._changed = threading.Condition()
        self._jobs: list[_Job] = []  # those with sequences to take, oldest first
        self._running: list[_Step] = []
        self._turns = ReadingTurns[_Job](lambda job: job.tokens_left)
        self._step_tokens = _MIN_STEP_TOKENS
        self._is_stopped = False

    def start(self) -> None:
        for _ in range(self._streams):
            threading.Thread(target=self._run, name="engine", daemon=True).start()

    def submit(
        self, call: Call, compute: Compute, sequences: Sequence[Any], sizes: Sequence[int]
    ) -> Future[list[Any]]:
        job = _Job(call, Owner(call.scope, call), compute, sequences, sizes, sum(sizes), None)
        with self._changed:
            if self._is_stopped:
                raise cancelled_error()
            if len(self._running) == self._streams and call not in self._running_calls():
                job.queued_ns = monotonic_ns()
            self._jobs.append(job)
            self._changed.notify()
        return job.future

    def stop(self) -> None:
        with self._changed:
            self._is_stopped, jobs = True, self._jobs
            self._changed.notify_all()
        for job in jobs:
            self._end(job, cancelled_error())

    @torch.inference_mode()
    def _run(self) -> None:
        if torch.get_num_threads() != self._torch_threads:
            torch.set_num_threads(self._torch_threads)
        while self._step():
            pass

    def _step(self) -> bool:
        """Blocks while there is no work. False means stop."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_stopped)
            if self._is_stopped:
                return False
            jobs = self._jobs
            unwanted = {job for job in jobs if job.has_ended or job.call.cancelled or job.call.ended}
            step, tokens = self._plan([job for job in jobs if job not in unwanted])
            self._jobs = [job for job in jobs if job.taken < len(job.sizes) and job not in unwanted]
            self._running.append(step)
            self._report_phases(jobs)
            is_alone = len(self._running) == 1 and not self._jobs
            if self._jobs:
                self._changed.notify()
        for job in unwanted:
            self._end(job, cancelled_error())
        began_ns = monotonic_ns()
        groups: dict[Compute, _Step] = {}
        for job, indices in step.items():
            groups.setdefault(job.compute, {})[job] = indices
        with sharing_threads(1 if is_alone else self._streams):
            for compute, group in groups.items():
                self._compute(compute, group)
        with self._changed:
            self._running.remove(step)
            if tokens >= _MIN_STEP_TOKENS // 2:  # a smaller one says little of the speed
                affordable = tokens * _STEP_NS // (monotonic_ns() - began_ns + 1)
                self._step_tokens = min(max(affordable, _MIN_STEP_TOKENS), _MAX_STEP_TOKENS)
        return True

    def _plan(self, jobs: list[_Job]) -> tuple[_Step, int]:
        """With its tokens. A sequence cannot be divided, so one that exceeds the budget goes alone."""
        step: _Step = {}
        tokens, budget = 0, self._step_tokens
        if running := sum(sum(job.sizes[at] for at in one[job]) for one in self._running for job in one):
            # Steps of equal size are fewest. Otherwise a long one takes most calls, and leaves the other few.
            even = (running + sum(job.tokens_left for job in jobs)) // 2
            budget = min(budget, max(even, _MIN_STEP_TOKENS))
        for request in self._turns.take(jobs):
            for job in request:
                first = job.taken
                while job.taken < len(job.sizes):
                    if step and tokens + job.sizes[job.taken] > budget:
                        return step, tokens
                    tokens += job.sizes[job.taken]
                    job.tokens_left -= job.sizes[job.taken]
                    job.taken += 1
                    step[job] = range(first, job.taken)
        return step, tokens

    def _running_calls(self) -> set[Call]:
        return {job.call for step in self._running for job in step}

    def _report_phases(self, jobs: list[_Job]) -> None:
        """A call is queued unless one of its sequences is in a step."""
        running = self._running_calls()
        with jobs[0].call.gathering():
            for job in jobs:
                if job.queued_ns is not None:
                    job.call.enter(Phase.QUEUE, job.queued_ns)
                    job.queued_ns = None
            for job in jobs:
                job.call.enter(Phase.COMPUTE if job.call in running else Phase.QUEUE)

    def _compute(self, compute: Compute, step: _Step) -> None:
        places = [(job, index) for job, indices in step.items() for index in indices]
        try:
            results = compute([job.sequences[index] for job, index in places])
            for (job, index), result in zip(places, results, strict=True):
                job.results[index] = result
        except Exception as error:
            for job, indices in step.items():
                if len(step) == 1:
                    self._end(job, error)
                else:  # alone, only the job that is at fault fails
                    self._compute(compute, {job: indices})
        with places[0][0].call.gathering():
            for job in step:
                if len(job.results) == len(job.sizes):
                    self._end(job)

    def _end(self, job: _Job, error: Exception | None = None) -> None:
        with self._changed:
            had_ended, job.has_ended = job.has_ended, True
        if had_ended:
            return
        if error:
            job.future.set_exception(error)
        else:
            job.future.set_result([job.results[index] for index in range(len(job.sizes))])
