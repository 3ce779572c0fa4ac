"""A model in a worker process that is replaced when it dies.

Requests wait here, not in the worker, so a death fails only the ones that the worker held. Every request
ends in exactly one final reply or one error.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncGenerator

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event
from handrail.core.frames import Batch, BatchTaken, Cancel, Failure, Load, Loaded, Reply, Stop
from handrail.core.model import Activity, ModelState
from handrail.core.requests import Request
from handrail.hosting.plan import ModelPlan
from handrail.hosting.process import WorkerOptions, WorkerProcess, spawn_worker

logger = logging.getLogger("handrail")

_EXIT_GRACE_S = 2.0  # for a worker that is already on its way out
_STOP_GRACE_S = 10.0  # for a running call and the model's own clean-up
_FIRST_BACK_OFF_S = 0.25
_LONGEST_BACK_OFF_S = 30.0
_STABLE_AFTER_S = 10.0  # a worker that lived this long is replaced without delay
_SHUTTING_DOWN = "The server is shutting down."


class SupervisedModel:
    def __init__(self, plan: ModelPlan, options: WorkerOptions) -> None:
        self.info = plan.info
        self.state = ModelState.LOADING
        self.details: dict[str, str] = {}
        self.spec = plan.spec  # what the next worker will load
        self._options = options
        self._worker: WorkerProcess | None = None
        self._worker_is_free = False
        self._supervision: asyncio.Task[None] | None = None
        self._call_ids = itertools.count()
        self._waiting: dict[int, Request] = {}  # not yet sent to a worker, oldest first
        self._replies: dict[int, asyncio.Queue[Reply]] = {}  # every open call, waiting or sent

    @property
    def activity(self) -> Activity:
        return Activity(len(self._replies) - len(self._waiting), len(self._waiting))

    async def start(self) -> None:
        """Return when the model can answer. A first load that fails is an error, and is not tried again."""
        self._supervision = asyncio.create_task(self._supervise(await self._load()))

    async def stop(self) -> None:
        """Let the worker finish its batch and close its runtime, within a grace period."""
        self.state = ModelState.STOPPED
        if (worker := self._worker) and self._supervision:
            worker.send(Stop())
            # Supervision reads replies until the worker has sent its last, and then returns.
            await asyncio.wait([self._supervision], timeout=_STOP_GRACE_S)
            await worker.end(_EXIT_GRACE_S)
        self.kill()
        if self._supervision:
            await asyncio.wait([self._supervision])

    def kill(self) -> None:
        """Fail every open request and end the worker now. `stop` must still be awaited."""
        self.state = ModelState.STOPPED
        if self._worker:
            self._worker.kill()
        if self._supervision and not self._supervision.cancelling():
            self._supervision.cancel()
        self._fail(list(self._replies), _SHUTTING_DOWN, ErrorCode.UNAVAILABLE)

    async def submit(self, request: Request) -> AsyncGenerator[Event, None]:
        if self.state is ModelState.STOPPED:
            raise HandrailError(_SHUTTING_DOWN, ErrorCode.UNAVAILABLE)
        call_id = next(self._call_ids)
        replies = self._replies[call_id] = asyncio.Queue()
        self._waiting[call_id] = request
        self._dispatch()
        try:
            while True:
                reply = await replies.get()
                if isinstance(reply.content, Failure):
                    raise HandrailError(reply.content.message, reply.content.code)
                if reply.content is not None:
                    yield reply.content
                if reply.final:
                    return
        finally:
            self._abandon(call_id)

    def _abandon(self, call_id: int) -> None:
        was_open = self._replies.pop(call_id, None) is not None
        was_sent = self._waiting.pop(call_id, None) is None
        if was_open and was_sent and self._worker:
            self._worker.send(Cancel(call_id))

    def _dispatch(self) -> None:
        if self.state is ModelState.READY and self._worker and self._worker_is_free and self._waiting:
            call_id = next(iter(self._waiting))
            self._worker_is_free = False
            self._worker.send(Batch({call_id: self._waiting.pop(call_id)}))

    def _route(self, reply: Reply) -> None:
        if replies := self._replies.get(reply.call_id):
            replies.put_nowait(reply)
            if reply.final:
                del self._replies[reply.call_id]

    def _fail(self, call_ids: list[int], message: str, code: ErrorCode) -> None:
        for call_id in call_ids:
            self._waiting.pop(call_id, None)
            self._route(Reply(call_id, Failure(message, code), final=True))

    async def _load(self) -> WorkerProcess:
        worker = await spawn_worker(self._options)
        worker.send(Load(self.spec, self._options.aliases))
        try:
            answer = await worker.receive()
        except asyncio.CancelledError:
            await worker.end(grace_s=0)
            raise
        if not isinstance(answer, Loaded):
            ending = await worker.end(_EXIT_GRACE_S)
            cause = answer.message if isinstance(answer, Failure) else f"its worker {ending}."
            raise HandrailError(f"'{self.info.name}' failed to load: {cause}", ErrorCode.UNAVAILABLE)
        self._worker, self._worker_is_free = worker, True
        self.state, self.details = ModelState.READY, answer.details
        self._dispatch()
        return worker

    async def _supervise(self, worker: WorkerProcess) -> None:
        delay_s = 0.0
        while True:
            started_at = time.monotonic()
            await self._relay(worker)
            if self.state is ModelState.STOPPED:
                return
            await self._bury(worker)
            if time.monotonic() - started_at > _STABLE_AFTER_S:
                delay_s = 0.0
            worker, delay_s = await self._replace(delay_s)

    async def _relay(self, worker: WorkerProcess) -> None:
        while (frame := await worker.receive()) is not None:
            if isinstance(frame, Reply):
                self._route(frame)
            elif isinstance(frame, BatchTaken):
                self._worker_is_free = True
                self._dispatch()

    async def _bury(self, worker: WorkerProcess) -> None:
        self._worker, self.state = None, ModelState.RESTARTING
        ending = await worker.end(_EXIT_GRACE_S)
        message = f"The worker of '{self.info.name}' {ending} and is being restarted."
        logger.error(message)
        self._fail([key for key in self._replies if key not in self._waiting], message, ErrorCode.INTERNAL)

    async def _replace(self, delay_s: float) -> tuple[WorkerProcess, float]:
        """Load until it works. Also returns the delay that the next restart is due."""
        while True:
            await asyncio.sleep(delay_s)
            delay_s = min(max(2 * delay_s, _FIRST_BACK_OFF_S), _LONGEST_BACK_OFF_S)
            try:
                return await self._load(), delay_s
            except (HandrailError, OSError) as error:
                logger.error("%s (next try in %g s)", error, delay_s)
                message = f"'{self.info.name}' failed to restart; the server's log has the cause."
                self._fail(list(self._waiting), message, ErrorCode.UNAVAILABLE)
