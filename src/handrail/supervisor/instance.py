"""One copy of a model: a worker process that is replaced when it dies."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Failure
from handrail.core.model import ModelState
from handrail.core.streams import cancel_once
from handrail.core.upstream import Asker, Services
from handrail.logs.child_output import print_as
from handrail.supervisor.calls import ModelCounters, OpenCall
from handrail.supervisor.process import WorkerOptions, spawn_worker
from handrail.supervisor.worker_client import WarmUp, WorkerClient
from handrail.wire.frames import Load, Loaded, Stop

logger = logging.getLogger("handrail")

SHUTTING_DOWN = "The server is shutting down."

_READY = ModelState.READY  # as an enum's members are slow to look up
_EXIT_GRACE_S = 2.0  # for a worker that is already on its way out
_STOP_GRACE_S = 10.0  # for a running call and the model's own clean-up
_FIRST_BACK_OFF_S = 0.25
_LONGEST_BACK_OFF_S = 30.0
_STABLE_AFTER_S = 10.0  # a worker that lived this long is replaced without delay


@dataclass(frozen=True, slots=True)
class InstanceContext:
    """What an instance needs of its model."""

    options: WorkerOptions
    services: Services | None
    counters: ModelCounters
    warm_ups: Sequence[WarmUp]
    load_frame: Callable[[], Load]
    on_free: Callable[[], None]  # whenever the instance can take a batch
    on_death: Callable[["Instance", Sequence[OpenCall]], None]  # with the calls that it had not begun
    on_failed_restart: Callable[[], None]


class Instance:
    def __init__(self, context: InstanceContext) -> None:
        self.state = ModelState.LOADING
        self.details: dict[str, str] = {}
        self.failure = ""  # why it is restarting
        self._context = context
        self._client: WorkerClient | None = None  # with the last worker that loaded
        self.newest_client: WorkerClient | None = None  # with the last that was started
        self._supervision: asyncio.Task[None] | None = None

    @property
    def usage(self) -> dict[str, float]:
        return self._client.usage if self._client else {}

    @property
    def held_count(self) -> int:
        return len(self._client.held_calls) if self._client else 0

    @property
    def asker(self) -> Asker | None:
        return self._client

    def free_client(self, early: bool) -> WorkerClient | None:
        """Its worker, if that has room for a batch, or with `early` for one call behind the running batch."""
        client = self._client
        if not client or (client.is_in_batch and not (early and client.takes_early)):
            return None
        is_held = client.fault or client.blocking_asks
        return client if self.state is _READY and not is_held else None

    @property
    def _loaded(self) -> WorkerClient:
        assert self._client
        return self._client

    async def start(self) -> None:
        """Return when it can answer. A first load that fails is an error, and is not tried again."""
        await self._load()
        self._supervision = asyncio.create_task(self._supervise())

    def cancel(self, call: OpenCall) -> None:
        if self._client:
            self._client.cancel(call)

    async def probe(self) -> bool:
        return self.state is ModelState.READY and await self._loaded.probe()

    async def stop(self) -> None:
        """Let the worker finish its batch and close its runtime, within a grace period."""
        was_ready, self.state = self.state is ModelState.READY, ModelState.STOPPED
        if was_ready and self._supervision:
            await self._ask_to_stop(self._supervision)
        else:
            self.kill()
        if self._client:
            await self._client.worker.end(_EXIT_GRACE_S)
        self.kill()
        if self._supervision:
            await asyncio.wait([self._supervision])

    def kill(self) -> None:
        """`stop` must still be awaited."""
        self.state = ModelState.STOPPED
        if self._client:
            self._client.worker.kill()
            self._client.disconnect()
            self._client.fail_calls(SHUTTING_DOWN, ErrorCode.UNAVAILABLE)
        if self._supervision:
            cancel_once(self._supervision)

    async def _ask_to_stop(self, supervision: asyncio.Task[None]) -> None:
        """Supervision reads replies until the worker has sent its last, and then returns."""
        options = self._context.options
        self._loaded.worker.send(Stop())
        await asyncio.wait([supervision], timeout=_STOP_GRACE_S)
        if options.clean_up_s > _STOP_GRACE_S and not self._loaded.is_in_batch:
            await asyncio.wait([supervision], timeout=options.clean_up_s - _STOP_GRACE_S)
        if not supervision.done():
            work = "a request" if self._loaded.is_in_batch else "its clean-up"
            logger.warning(
                "The worker of '%s' has not finished %s in time, and is ended.", options.name, work
            )

    async def _load(self) -> None:
        context = self._context
        failed = f"'{context.options.name}' failed to load"
        try:
            load = context.load_frame()
            if context.options.check_load:
                load = await asyncio.to_thread(context.options.check_load, load)
            worker = await spawn_worker(context.options)
        except (HandrailError, OSError) as error:
            raise HandrailError(f"{failed}: {error}", ErrorCode.UNAVAILABLE) from error
        client = WorkerClient(worker, context.options, context.services, context.counters, context.on_free)
        self.newest_client = client
        try:
            answer = await client.load(load, context.warm_ups)
        except asyncio.CancelledError:
            client.disconnect()
            await worker.end(grace_s=0)
            raise
        if self.state is ModelState.STOPPED:
            answer = Failure(SHUTTING_DOWN, ErrorCode.UNAVAILABLE)
        if not isinstance(answer, Loaded):
            client.disconnect()
            worker.send(Stop())  # it may have loaded, and only its warm-up failed
            ending = await worker.end(_EXIT_GRACE_S)
            self._log_traceback(answer.traceback if answer else "")
            cause = answer.message if isinstance(answer, Failure) else f"its worker {ending}."
            raise HandrailError(f"{failed}: {cause}", ErrorCode.UNAVAILABLE)
        self._client, self.state, self.details = client, ModelState.READY, answer.details
        self.failure = context.counters.logged_traceback = ""
        context.on_free()

    def _log_traceback(self, traceback: str) -> None:
        if traceback not in ("", self._context.counters.logged_traceback):
            self._context.counters.logged_traceback = traceback
            print_as(self._context.options.name, traceback)

    async def _supervise(self) -> None:
        delay_s = 0.0
        while True:
            started_at = time.monotonic()
            await self._loaded.read_frames()
            if self.state is ModelState.STOPPED:
                return
            await self._handle_death()
            if time.monotonic() - started_at > _STABLE_AFTER_S:
                delay_s = 0.0
            delay_s = await self._replace(delay_s)

    async def _handle_death(self) -> None:
        self.state = ModelState.RESTARTING
        self._loaded.disconnect()
        self._context.on_death(self, self._loaded.recall_early())
        self._context.counters.restarts += 1
        ending = await self._loaded.worker.end(_EXIT_GRACE_S)
        if self._loaded.fault:
            ending = f"{self._loaded.fault},"
        message = f"The worker of '{self._context.options.name}' {ending} and is being restarted."
        logger.error(message)
        self.failure = message
        self._loaded.fail_calls(message, ErrorCode.INTERNAL)

    async def _replace(self, delay_s: float) -> float:
        """Load until it works. Returns the delay that the next restart is due."""
        while True:
            await asyncio.sleep(delay_s)
            delay_s = min(max(2 * delay_s, _FIRST_BACK_OFF_S), _LONGEST_BACK_OFF_S)
            try:
                await self._load()
            except HandrailError as error:
                logger.error("%s (next try in %g s)", error, delay_s)
                self.failure = error.message
                self._context.on_failed_restart()
            else:
                return delay_s
