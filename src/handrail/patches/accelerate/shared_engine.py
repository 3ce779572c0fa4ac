"""Steps one engine for all the calls that wait on it, with no thread of its own.

One waiting thread drives, and hands over when its own call needs it. So a lone call runs on its caller's
thread, and nothing runs while no call is open. Only the driver touches the engine and a job's rows.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import torch
from torch import Tensor

from handrail.engine.engine import Engine, Prompt
from handrail.engine.sequence import Sequence
from handrail.engine.stats import StatsReporter
from handrail.patches.accelerate.decoding import Decoding
from handrail.patches.accelerate.native_resources import release_openmp_threads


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
        self.prompts = prompts
        self.decoding = decoding
        self.rows: list[_Row] = []
        self.error: BaseException | None = None
        self.is_due = True  # it is the caller's move: to begin, to judge a token, or to leave
        self.is_withdrawn = False
        self.arrived_s = monotonic()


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
    def entered(self, job: GenerateJob) -> Iterator[None]:
        with self._changed:
            self._jobs.append(job)
        try:
            yield
        finally:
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
            for job in jobs:
                if not (job.is_due or job.is_withdrawn):
                    self._attend(job)
            if own.is_due:
                return
            try:
                self._engine.step()
            except BaseException as error:
                for job in (job for job in jobs if not job.decoding.is_finished):
                    self._end(job, error if job is own else RuntimeError(f"The engine failed: {error!r}"))

    def _attend(self, job: GenerateJob) -> None:
        try:
            if not job.rows:
                for prompt in job.prompts:
                    job.rows.append(_Row(self._engine, prompt))
                    self._stats.count_visuals(prompt)
            else:
                self._advance(job)
        except Exception as error:
            self._end(job, error)

    def _advance(self, job: GenerateJob) -> None:
        for index in job.decoding.padded_rows:
            job.rows[index].leave(self._engine)
        if not all(row.is_ready for row in job.rows):
            return
        tokens = job.decoding.choose(torch.stack([row.logits for row in job.rows]))
        if not job.rows[0].generated_tokens:
            with self._stats.generations() as counts:
                counts.count_first_token(monotonic() - job.arrived_s)
        # The engine goes on with them while the caller judges, so a callback does not cost its call a step.
        for row, token in zip(job.rows, tokens, strict=True):
            row.append(token)
        if job.decoding.calls_back:
            self._wake(job)
            return
        job.decoding.judge()
        if job.decoding.is_finished:
            self._end(job, None)

    def _end(self, job: GenerateJob, error: BaseException | None) -> None:
        job.error = error
        for row in job.rows:
            row.leave(self._engine)
        self._wake(job)

    def _wake(self, job: GenerateJob) -> None:
        with self._changed:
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
