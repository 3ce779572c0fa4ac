"""Keeps the engine stepping while there is work, and hands each new token to its reply."""

import queue
from contextlib import ExitStack
from dataclasses import dataclass

from handrail.core.errors import HandrailError, reportable
from handrail.core.phases import Phase
from handrail.engine.engine import Engine, Prompt, SequenceError
from handrail.engine.ops.devices import is_broken
from handrail.engine.phases import StepPhases
from handrail.engine.sequence import Sequence
from handrail.engine.stats import StatsReporter
from handrail.worker.runtimes.generate.replies.reply import ReplyStream


@dataclass(slots=True)
class EngineJob:
    prompt: Prompt
    reply: ReplyStream
    held: ExitStack  # closed when the prompt has been read, or is no longer wanted
    is_read: bool = False


class EngineLoop:
    """`run` owns the engine; any thread may `submit` and `stop`."""

    def __init__(self, engine: Engine, stats: StatsReporter) -> None:
        self._engine = engine
        self._stats = stats
        stats.watch(engine)
        self._inbox: queue.SimpleQueue[EngineJob | None] = queue.SimpleQueue()
        self._jobs: dict[Sequence, EngineJob] = {}

    def submit(self, job: EngineJob) -> None:
        job.reply.call.enter(Phase.QUEUE)
        self._inbox.put(job)

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        while self._take_job():
            self._retire()
            while self._jobs and self._inbox.empty():
                self._step()
                self._retire()

    def _take_job(self) -> bool:
        """Blocks while the engine is idle. False means stop."""
        if (job := self._inbox.get()) is not None:
            self._start(job)
        return job is not None

    def _step(self) -> None:
        try:
            phases = StepPhases(sequence for sequence, job in self._jobs.items() if not job.is_read)
            ready = self._engine.step()
            for sequence, job in self._jobs.items():
                job.reply.call.enter(phases.of(sequence), phases.began_ns)
            for sequence in ready:
                if not (job := self._jobs[sequence]).is_read:
                    job.is_read, job.reply.cached_tokens = True, sequence.skipped
                    job.held.close()
                job.reply.push(sequence.tokens[-1])
        except SequenceError as error:
            self._jobs[error.sequence].reply.call.fail(HandrailError(error.message, error.code))
        except Exception as error:
            if is_broken(self._engine.network.ops.device):
                raise  # only a new worker can serve
            failure = reportable(error)
            for job in self._jobs.values():
                job.reply.call.fail(failure)

    def _start(self, job: EngineJob) -> None:
        reply = job.reply
        try:
            sequence = self._engine.add(job.prompt, reply, reply.score if reply.scores_prompt else None)
        except HandrailError as error:
            reply.call.fail(error)
            job.held.close()
            return
        self._jobs[sequence] = job
        self._stats.count_visuals(job.prompt)
        reply.begin()

    def _retire(self) -> None:
        for sequence, job in list(self._jobs.items()):
            if (call := job.reply.call).cancelled or call.ended:
                call.finish()
                job.held.close()
                self._engine.remove(sequence)
                del self._jobs[sequence]
        self._stats.report(is_idle=not self._jobs)
