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
from handrail.engine.meter import Meter
from handrail.engine.sequence import Sequence
from handrail.patches.accelerate.decoding import Decoding
from handrail.patches.accelerate.leftovers import dismiss_team


class _Row:
    def __init__(self, engine: Engine, prompt: Prompt) -> None:
        self.cached_tokens = 0
        self.generated_tokens = 0
        self._mailbox = _Mailbox()
        self.sequence: Sequence | None = engine.add(prompt, self._mailbox)

    @property
    def is_ready(self) -> bool:
        return self.sequence is None or self._mailbox.is_fresh

    def take_logits(self) -> Tensor:
        self._mailbox.is_fresh = False
        return self._mailbox.logits

    def append(self, token: int) -> None:
        if self.sequence is not None:
            if not self.generated_tokens:
                self.cached_tokens = self.sequence.skipped
            self.sequence.tokens.append(token)
            self.generated_tokens += 1

    def leave(self, engine: Engine) -> None:
        if self.sequence is not None:
            engine.remove(self.sequence)
            self.sequence = None


class _Mailbox:
    """A chooser that leaves the choice for when all the rows of the call have their logits."""

    logits: Tensor
    is_fresh = False

    def choose(self, logits: Tensor, history: list[int]) -> None:
        self.logits, self.is_fresh = logits, True


class Job:
    def __init__(self, prompts: list[Prompt], decoding: Decoding) -> None:
        self.prompts = prompts
        self.decoding = decoding
        self.rows: list[_Row] = []
        self.error: BaseException | None = None
        self.is_due = True  # it is the caller's move: to begin, to judge a token, or to leave
        self.is_withdrawn = False
        self.arrived_s = monotonic()


class Relay:
    def __init__(self, engine: Engine, meter: Meter) -> None:
        self._engine = engine
        self._meter = meter
        self._changed = threading.Condition()
        self._is_driven = False
        self._jobs: list[Job] = []
        with meter.generations():  # from zero, so that a rate sees the first
            pass
        meter.watch(engine)

    @contextmanager
    def entered(self, job: Job) -> Iterator[None]:
        with self._changed:
            self._jobs.append(job)
        try:
            yield
        finally:
            with self._changed:
                job.is_withdrawn = True
                if not self._is_driven:
                    self._sweep()
            dismiss_team()

    def wait(self, job: Job) -> None:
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
                    dismiss_team()
        if job.error is not None:
            raise job.error

    def _wait_or_take_over(self, job: Job) -> bool:
        with self._changed:
            job.is_due = job.error is not None
            if self._is_driven:
                dismiss_team()
            self._changed.wait_for(lambda: job.is_due or not self._is_driven)
            if job.is_due:
                return False
            self._is_driven = True
            return True

    def _drive(self, own: Job) -> None:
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

    def _attend(self, job: Job) -> None:
        try:
            if not job.rows:
                for prompt in job.prompts:
                    job.rows.append(_Row(self._engine, prompt))
                    self._meter.count_visuals(prompt)
            else:
                self._advance(job)
        except Exception as error:
            self._end(job, error)

    def _advance(self, job: Job) -> None:
        for index in job.decoding.padded_rows:
            job.rows[index].leave(self._engine)
        if not all(row.is_ready for row in job.rows):
            return
        tokens = job.decoding.choose(torch.stack([row.take_logits() for row in job.rows]))
        if not job.rows[0].generated_tokens:
            with self._meter.generations() as counts:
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

    def _end(self, job: Job, error: BaseException | None) -> None:
        job.error = error
        for row in job.rows:
            row.leave(self._engine)
        self._wake(job)

    def _wake(self, job: Job) -> None:
        with self._changed:
            job.is_due = True
            self._changed.notify_all()

    def _sweep(self) -> None:
        for job in [job for job in self._jobs if job.is_withdrawn]:
            self._jobs.remove(job)
            for row in job.rows:
                row.leave(self._engine)
            with self._meter.generations() as counts:
                counts.count_tokens(
                    prompt=sum(len(prompt.tokens) for prompt in job.prompts),
                    cached=sum(row.cached_tokens for row in job.rows),
                    generated=sum(row.generated_tokens for row in job.rows),
                )
        self._meter.report(is_idle=not self._jobs)
