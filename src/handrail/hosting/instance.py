"""One copy of a model: a worker process that is replaced when it dies."""

import asyncio
import logging
import time
from collections.abc import Callable

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.frames import Batch, BatchTaken, Cancel, Failure, Load, Loaded, Reply, Stop
from handrail.core.model import ModelState
from handrail.core.upstream import GenerateCalled
from handrail.hosting.calls import OpenCalls
from handrail.hosting.process import WorkerOptions, WorkerProcess, spawn_worker

logger = logging.getLogger("handrail")

_EXIT_GRACE_S = 2.0  # for a worker that is already on its way out
_STOP_GRACE_S = 10.0  # for a running call and the model's own clean-up
_FIRST_BACK_OFF_S = 0.25
_LONGEST_BACK_OFF_S = 30.0
_STABLE_AFTER_S = 10.0  # a worker that lived this long is replaced without delay


class Instance:
    """`on_free` is called whenever it can take a batch, and `on_failed_restart` whenever a restart fails."""

    def __init__(
        self,
        options: WorkerOptions,
        calls: OpenCalls,
        load_frame: Callable[[], Load],
        on_free: Callable[[], None],
        on_failed_restart: Callable[[], None],
    ) -> None:
        self.state = ModelState.LOADING
        self.details: dict[str, str] = {}
        self._options = options
        self._calls = calls
        self._load_frame = load_frame
        self._on_free = on_free
        self._on_failed_restart = on_failed_restart
        self._worker: WorkerProcess | None = None
        self._supervision: asyncio.Task[None] | None = None
        self._held: set[int] = set()  # the calls that the worker has not ended, wanted or not
        self._is_in_batch = False
        self._is_paused = False
        self._progress = asyncio.Event()

    @property
    def is_free(self) -> bool:
        return self.state is ModelState.READY and not (self._is_in_batch or self._is_paused)

    async def start(self) -> None:
        """Return when it can answer. A first load that fails is an error, and is not tried again."""
        self._supervision = asyncio.create_task(self._supervise(await self._load()))

    def take(self, call_ids: list[int]) -> None:
        assert self._worker is not None
        self._is_in_batch = True
        self._held.update(call_ids)
        self._worker.send(Batch({call_id: self._calls.waiting.pop(call_id) for call_id in call_ids}))

    def cancel(self, call_id: int) -> None:
        if call_id in self._held and self._worker:
            self._worker.send(Cancel(call_id))

    async def pause(self) -> None:
        """Take no more work, and return when all that it has is done."""
        self._is_paused = True
        while self._held or self._is_in_batch:
            self._progress.clear()
            await self._progress.wait()

    def resume(self) -> None:
        self._is_paused = False
        self._on_free()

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
        """`stop` must still be awaited."""
        self.state = ModelState.STOPPED
        if self._worker:
            self._worker.kill()
        if self._supervision and not self._supervision.cancelling():
            self._supervision.cancel()

    async def _load(self) -> WorkerProcess:
        failed = f"'{self._options.name}' failed to load"
        try:
            worker = await spawn_worker(self._options)
        except (HandrailError, OSError) as error:
            raise HandrailError(f"{failed}: {error}", ErrorCode.UNAVAILABLE) from error
        worker.send(self._load_frame())
        try:
            answer = await worker.receive()
        except asyncio.CancelledError:
            await worker.end(grace_s=0)
            raise
        if not isinstance(answer, Loaded):
            ending = await worker.end(_EXIT_GRACE_S)
            cause = answer.message if isinstance(answer, Failure) else f"its worker {ending}."
            raise HandrailError(f"{failed}: {cause}", ErrorCode.UNAVAILABLE)
        self._worker, self.state, self.details = worker, ModelState.READY, answer.details
        self._on_free()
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
                self._calls.route(frame)
                if frame.final:
                    self._held.discard(frame.call_id)
            elif isinstance(frame, BatchTaken):
                self._is_in_batch = False
                self._on_free()
            elif isinstance(frame, GenerateCalled):
                self._calls.generate_calls["engine" if frame.on_engine else "transformers"] += 1
            self._progress.set()

    async def _bury(self, worker: WorkerProcess) -> None:
        self._worker, self.state = None, ModelState.RESTARTING
        ending = await worker.end(_EXIT_GRACE_S)
        message = f"The worker of '{self._options.name}' {ending} and is being restarted."
        logger.error(message)
        self._calls.fail(self._held, message, ErrorCode.INTERNAL)
        self._held, self._is_in_batch = set(), False
        self._progress.set()

    async def _replace(self, delay_s: float) -> tuple[WorkerProcess, float]:
        """Load until it works. Also returns the delay that the next restart is due."""
        while True:
            await asyncio.sleep(delay_s)
            delay_s = min(max(2 * delay_s, _FIRST_BACK_OFF_S), _LONGEST_BACK_OFF_S)
            try:
                return await self._load(), delay_s
            except HandrailError as error:
                logger.error("%s (next try in %g s)", error, delay_s)
                self._on_failed_restart()
