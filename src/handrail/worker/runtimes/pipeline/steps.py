"""Packs the sequences of all open calls into an encoder's steps, on one thread."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Any
from weakref import WeakSet

import torch

from handrail.core.errors import cancelled_error
from handrail.core.owner import Owner
from handrail.core.phases import Phase
from handrail.core.runtime import Call
from handrail.engine.shares import ReadingTurns

# A result for each sequence. Sequences are computed together if theirs are equal.
Compute = Callable[[list[Any]], Iterable[Any]]

# A newcomer waits for the step that is running, so a step is as short as the kernels' speed allows.
_STEP_NS = 10**8
_MIN_STEP_TOKENS, _MAX_STEP_TOKENS = 512, 2048


@dataclass(slots=True, eq=False)
class _Job:
    call: Call
    owner: Owner
    compute: Compute
    sequences: Sequence[Any]
    sizes: Sequence[int]  # in tokens
    tokens_left: int
    queued_ns: int | None  # if it came during a step, and until its call has said so
    future: Future[list[Any]] = field(default_factory=Future)
    results: list[Any] = field(default_factory=list)


_Step = dict[_Job, int]  # how many of each job's next sequences


class StepLoop:
    """`run` owns the encoder; any thread may `submit` and `stop`."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: list[_Job] = []  # oldest first
        self._turns = ReadingTurns[_Job](lambda job: job.tokens_left)
        self._step_tokens = _MIN_STEP_TOKENS
        self._running = WeakSet[Call]()
        self._is_stepping = self._is_stopped = False

    def submit(
        self, call: Call, compute: Compute, sequences: Sequence[Any], sizes: Sequence[int]
    ) -> Future[list[Any]]:
        queued_ns = monotonic_ns() if self._is_stepping else None
        job = _Job(call, Owner(call.scope, call), compute, sequences, sizes, sum(sizes), queued_ns)
        with self._changed:
            if self._is_stopped:
                raise cancelled_error()
            self._jobs.append(job)
            self._changed.notify()
        return job.future

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    @torch.inference_mode()
    def run(self) -> None:
        while self._wait_for_jobs():
            try:
                self._step()
            except Exception as error:  # without this thread, every later call would hang
                self._fail_all(error)
        self._fail_all(cancelled_error())

    def _fail_all(self, error: Exception) -> None:
        for job in list(self._jobs):
            if not job.future.done():
                job.future.set_exception(error)

    def _wait_for_jobs(self) -> bool:
        """False means stop."""
        with self._changed:
            self._jobs = [job for job in self._jobs if not job.future.done()]
            self._is_stepping = False
            self._changed.wait_for(lambda: self._jobs or self._is_stopped)
            self._is_stepping = True
            return not self._is_stopped

    def _step(self) -> None:
        jobs = []
        for job in list(self._jobs):
            if job.call.cancelled or job.call.ended:
                job.future.set_exception(cancelled_error())
            else:
                jobs.append(job)
        step, tokens = self._plan(jobs)
        self._report_phases(jobs, step)
        began_ns = monotonic_ns()
        groups: dict[Compute, _Step] = {}
        for job, count in step.items():
            groups.setdefault(job.compute, {})[job] = count
        for compute, group in groups.items():
            _compute(compute, group)
        if tokens >= _MIN_STEP_TOKENS // 2:  # a smaller one says little of the speed
            affordable = tokens * _STEP_NS // (monotonic_ns() - began_ns + 1)
            self._step_tokens = min(max(affordable, _MIN_STEP_TOKENS), _MAX_STEP_TOKENS)

    def _plan(self, jobs: list[_Job]) -> tuple[_Step, int]:
        """With its tokens. A sequence cannot be divided, so one that exceeds the budget goes alone."""
        step: _Step = {}
        tokens = 0
        for request in self._turns.take(jobs):
            for job in request:
                for index in range(len(job.results), len(job.sizes)):
                    if step and tokens + job.sizes[index] > self._step_tokens:
                        return step, tokens
                    step[job] = step.get(job, 0) + 1
                    tokens += job.sizes[index]
        return step, tokens

    def _report_phases(self, jobs: list[_Job], step: _Step) -> None:
        """A call is queued unless one of its sequences is in the step."""
        former, self._running = self._running, WeakSet(job.call for job in step)
        for job in jobs:
            if job.queued_ns is not None and job.call not in former:
                job.call.enter(Phase.QUEUE, job.queued_ns)
            job.queued_ns = None
        for job in jobs:
            job.call.enter(Phase.COMPUTE if job.call in self._running else Phase.QUEUE)


def _compute(compute: Compute, step: _Step) -> None:
    sequences = [one for job, count in step.items() for one in job.sequences[len(job.results) :][:count]]
    try:
        results = list(compute(sequences))
    except Exception as error:
        if len(step) == 1:
            next(iter(step)).future.set_exception(error)
            return
        results = []
    if not results:  # alone, only the job that is at fault fails
        for job, count in step.items():
            _compute(compute, {job: count})
        return
    start = 0
    for job, count in step.items():
        done = len(job.results)
        job.tokens_left -= sum(job.sizes[done : done + count])
        job.results += results[start : start + count]
        start += count
        if len(job.results) == len(job.sizes):
            job.future.set_result(job.results)
