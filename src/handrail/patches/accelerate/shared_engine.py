"""Steps one engine for all the calls that wait on it, with no thread of its own.

One waiting thread drives, and hands over when its own call needs it. So a lone call runs on its caller's
thread, and nothing runs while no call is open. Only the driver touches the engine and a job's rows.
"""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic, sleep

import torch
from torch import Tensor

from handrail.core.owner import Owner
from handrail.core.phases import Phase
from handrail.core.runtime import Call
from handrail.engine.engine import Engine, Prompt, SequenceError
from handrail.engine.phases import StepPhases
from handrail.engine.sequence import Sequence
from handrail.engine.stats import StatsReporter
from handrail.patches.accelerate.decoding import Decoding, choose_tokens
from handrail.patches.accelerate.native_resources import release_openmp_threads

_CALLBACK_POLL_S = 0.001
_AWAITED_FIRST = (
    Phase.MEDIA,
    Phase.PREFILL,
    Phase.QUEUE,
    Phase.DECODE,
)  # a job goes at its slowest row's pace


class _Row:
    """A chooser that leaves the choice for when all the rows of the call have their logits."""

    logits: Tensor

    def __init__(self, engine: Engine, prompt: Prompt) -> None:
        self.cached_tokens = 0
        self.generated_tokens = 0
        self._is_fresh = False
        self.sequence: Sequence | None = engine.add(prompt, self)

    @property
    def is_ready(self) -> bool:
        return self.sequence is None or self._is_fresh

    def choose(self, logits: Tensor, history: list[int]) -> None:
        self.logits, self._is_fresh = logits, True

    def append(self, token: int) -> None:
        self._is_fresh = False
        if self.sequence is not None:
            if not self.generated_tokens:
                self.cached_tokens = self.sequence.skipped
            self.sequence.tokens.append(token)
            self.generated_tokens += 1

    def leave(self, engine: Engine) -> None:
        if self.sequence is not None:
            engine.remove(self.sequence)
            self.sequence = None


class GenerateJob:
    def __init__(self, prompts: list[Prompt], decoding: Decoding) -> None:
        owner = Owner(request=object())
        self.prompts = [replace(prompt, owner=owner) for prompt in prompts]
        self.decoding = decoding
        self.rows: list[_Row] = []
        self.error: BaseException | None = None
        self.is_due = True  # it is the caller's move: to begin, to call back with a token, or to leave
        self.is_withdrawn = False
        self.is_awaited = False  # it is calling back with a token that a GPU has yet to compute
        self.arrived_s = monotonic()
        self.calls: Collection[Call] = ()

    def enter(self, phase: Phase, since_ns: int = 0) -> None:
        for call in self.calls:
            call.enter(phase, since_ns)

    def count_tokens(self, **counts: int) -> None:
        """Nothing tells which rows are whose in a batch of several requests."""
        if len(calls := list(self.calls)) == 1:
            calls[0].count_tokens(**counts)


class SharedEngine:
    def __init__(self, engine: Engine, stats: StatsReporter) -> None:
        self._engine = engine
        self._stats = stats
        self._changed = threading.Condition()
        self._is_driven = False
        self._jobs: list[GenerateJob] = []
        with stats.generations():  # from zero, so that a rate sees the first
            pass
        stats.watch(engine)

    @contextmanager
    def entered(self, job: GenerateJob, calls: Collection[Call]) -> Iterator[None]:
        job.calls = calls
        job.count_tokens(prompt=sum(len(prompt.tokens) for prompt in job.prompts))
        job.enter(Phase.QUEUE)
        with self._changed:
            self._jobs.append(job)
        try:
            yield
        finally:
            job.calls = ()
            for call in calls:
                call.enter(Phase.COMPUTE)
            with self._changed:
                job.is_withdrawn = True
                if not self._is_driven:
                    self._sweep()
            release_openmp_threads()

    def wait(self, job: GenerateJob) -> None:
        """Hand the job over until it is due again, or raise what went wrong with it."""
        if self._wait_or_take_over(job):
            try:
                self._drive(job)
            finally:
                with self._changed:
                    self._sweep()
                    self._is_driven = False
                    self._changed.notify_all()
                if len(self._jobs) > 1:
                    release_openmp_threads()
        if job.error is not None:
            raise job.error

    def _wait_or_take_over(self, job: GenerateJob) -> bool:
        with self._changed:
            job.is_due = job.error is not None
            if self._is_driven:
                release_openmp_threads()
            self._changed.wait_for(lambda: job.is_due or not self._is_driven)
            if job.is_due:
                return False
            self._is_driven = True
            return True

    def _drive(self, own: GenerateJob) -> None:
        while True:
            with self._changed:
                self._sweep()
                jobs = list(self._jobs)
            self._advance([job for job in jobs if not (job.is_due or job.is_withdrawn) and self._attend(job)])
            if own.is_due:
                return
            try:
                self._step(jobs)
                _await_callbacks([job for job in jobs if job.is_awaited])
            except SequenceError as error:
                (job,) = (job for job in jobs if any(row.sequence is error.sequence for row in job.rows))
                self._end(job, error.__cause__)  # torch's own error, which is what a handler catches
            except BaseException as error:
                for job in (job for job in jobs if not job.decoding.is_finished):
                    self._end(job, error if job is own else RuntimeError(f"The engine failed: {error!r}"))

    def _step(self, jobs: list[GenerateJob]) -> None:
        rows = (row for job in jobs for row in job.rows)
        phases = StepPhases(row.sequence for row in rows if row.sequence and not row.generated_tokens)
        self._engine.step()
        for job in jobs:
            if seen := {phases.of(row.sequence) for row in job.rows if row.sequence}:
                job.enter(min(seen, key=_AWAITED_FIRST.index), phases.began_ns)

    def _attend(self, job: GenerateJob) -> bool:
        """Returns whether all its rows have their logits."""
        try:
            for prompt in job.prompts[len(job.rows) :]:
                job.rows.append(_Row(self._engine, prompt))
                self._stats.count_visuals(prompt)
        except Exception as error:
            self._end(job, error)
            return False
        for index in job.decoding.padded_rows:
            job.rows[index].leave(self._engine)
        return all(row.is_ready for row in job.rows)

    def _advance(self, jobs: list[GenerateJob]) -> None:
        errors = choose_tokens({job.decoding: [row.logits for row in job.rows] for job in jobs})
        calling_back = []
        for job in jobs:
            if job.decoding in errors:
                self._end(job, errors.pop(job.decoding))
                continue
            if not job.rows[0].generated_tokens:
                with self._stats.generations() as counts:
                    counts.count_first_token(monotonic() - job.arrived_s)
                job.count_tokens(cached=sum(row.sequence.skipped for row in job.rows if row.sequence))
            job.count_tokens(generated=sum(row.sequence is not None for row in job.rows))
            job.enter(Phase.DECODE)
            # The engine goes on with them during a callback, so that does not cost its call a step.
            for row, token in zip(job.rows, job.decoding.latest, strict=True):
                row.append(token)
            if job.decoding.is_finished:
                self._end(job, None)
            elif job.decoding.calls_back:
                job.is_awaited = job.decoding.tokens.is_cuda
                calling_back.append(job)
        if calling_back:
            self._wake(*calling_back)

    def _end(self, job: GenerateJob, error: BaseException | None) -> None:
        job.error = error
        for row in job.rows:
            row.leave(self._engine)
        self._wake(job)

    def _wake(self, *jobs: GenerateJob) -> None:
        with self._changed:
            for job in jobs:
                job.is_due = True
            self._changed.notify_all()

    def _sweep(self) -> None:
        for job in [job for job in self._jobs if job.is_withdrawn]:
            self._jobs.remove(job)
            for row in job.rows:
                row.leave(self._engine)
            with self._stats.generations() as counts:
                counts.count_tokens(
                    prompt=sum(len(prompt.tokens) for prompt in job.prompts),
                    cached=sum(row.cached_tokens for row in job.rows),
                    generated=sum(row.generated_tokens for row in job.rows),
                )
        self._stats.report(is_idle=not self._jobs)


def _await_callbacks(jobs: list[GenerateJob]) -> None:
    """A GPU's step returns at once, and a call that is not back for the next choice sits a step out."""
    is_computing = True
    while is_computing and any(job.is_due and not job.is_withdrawn for job in jobs):
        # One more round follows the step's end, which a stopping criterion awaits to read its tokens.
        is_computing = not torch.cuda.current_stream(jobs[0].decoding.tokens.device).query()
        sleep(_CALLBACK_POLL_S)
    for job in jobs:
        job.is_awaited = False
