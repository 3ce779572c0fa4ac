"""Keeps the engine stepping while there is work, and hands each new token to its reply."""

import logging
import queue
from collections.abc import Callable
from dataclasses import dataclass

from handrail.core.errors import HandrailError, internal_error
from handrail.core.runtime import Call
from handrail.engine.engine import Engine, Prompt
from handrail.engine.sequence import Sequence
from handrail.engine.stats import StatsReporter
from handrail.worker.runtimes.generate.replies.reply import ReplyStream

logger = logging.getLogger("handrail")


@dataclass(frozen=True, slots=True)
class EngineJob:
    prompt: Prompt
    reply: ReplyStream


def fail_unexpectedly(*calls: Call) -> None:
    """Call this while handling the exception."""
    logger.exception("Generation failed inside Handrail.")
    for call in calls:
        call.fail(internal_error())


class EngineLoop:
    """`run` owns the engine; any thread may `submit` and `stop`."""

    def __init__(self, engine: Engine, stats: StatsReporter) -> None:
        self._engine = engine
        self._stats = stats
        stats.watch(engine)
        self._inbox: queue.SimpleQueue[tuple[EngineJob, Callable[[], None]] | None] = queue.SimpleQueue()
        self._replies: dict[Sequence, ReplyStream] = {}
        self._unread: dict[Sequence, Callable[[], None]] = {}

    def submit(self, job: EngineJob, on_prompt_done: Callable[[], None]) -> None:
        """`on_prompt_done` is called once, when the prompt has been read or is no longer wanted."""
        self._inbox.put((job, on_prompt_done))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        while self._take_job():
            self._retire()
            while self._replies and self._inbox.empty():
                self._step()
                self._retire()

    def _take_job(self) -> bool:
        """Blocks while the engine is idle. False means stop."""
        if (submitted := self._inbox.get()) is not None:
            self._start(*submitted)
        return submitted is not None

    def _step(self) -> None:
        try:
            for sequence in self._engine.step():
                self._prompt_done(sequence)
                self._replies[sequence].push(sequence.tokens[-1])
        except Exception:
            fail_unexpectedly(*(reply.call for reply in self._replies.values()))

    def _start(self, job: EngineJob, on_prompt_done: Callable[[], None]) -> None:
        try:
            sequence = self._engine.add(
                job.prompt, job.reply, job.reply.score if job.reply.scores_prompt else None
            )
        except HandrailError as error:
            job.reply.call.fail(error)
            on_prompt_done()
            return
        self._replies[sequence], self._unread[sequence] = job.reply, on_prompt_done
        self._stats.count_visuals(job.prompt)
        job.reply.begin()

    def _prompt_done(self, sequence: Sequence) -> None:
        if sequence in self._unread:
            self._replies[sequence].cached_tokens = sequence.skipped
            self._unread.pop(sequence)()

    def _retire(self) -> None:
        for sequence, reply in list(self._replies.items()):
            if reply.call.cancelled or reply.call.ended:
                reply.call.finish()
                self._prompt_done(sequence)
                self._engine.remove(sequence)
                del self._replies[sequence]
        self._stats.report(is_idle=not self._replies)
