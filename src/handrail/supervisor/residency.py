"""When a model's workers run: from its start or its first request, until it idles or its room is needed.

Work that has begun is never cut short. To make room, a model is drained: it finishes the requests that it
has and the sequences that are open, while newer requests are held back for its next turn.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextvars import Context
from functools import partial
from typing import Any, Protocol

from handrail.core.errors import ErrorCode, HandrailError, reportable
from handrail.core.model import ModelState
from handrail.logs.lines import RESIDENCY_LOGGER
from handrail.supervisor.budget import LOADED, LOADING, UNLOADED, UNLOADING, WAITING
from handrail.supervisor.calls import OpenCall
from handrail.supervisor.footprint import Footprint
from handrail.supervisor.held_calls import HeldCalls
from handrail.supervisor.instance import SHUTTING_DOWN
from handrail.supervisor.memory import POLL_S, MemoryPool
from handrail.supervisor.process import WorkerOptions
from handrail.supervisor.scheduler import RequestScheduler
from handrail.supervisor.upstream import is_asked_by_model
from handrail.supervisor.worker_client import WorkerClient
from handrail.targets.memory_estimates import MemoryEstimate

logger = logging.getLogger(RESIDENCY_LOGGER)

_PAUSE_S = 0.1  # a gap between requests that is longer ends a model's turn early
_STALL_S = 10.0  # a load that has taken no more memory for this long may be downloading, or stuck
# Each try may unload other models, so a broken one must not be tried at every request.
_FIRST_BACK_OFF_S = 1.0
_LONGEST_BACK_OFF_S = 30.0


class OnDemandWorkers(Protocol):
    """A model's copies."""

    @property
    def clients(self) -> Sequence[WorkerClient]: ...

    def estimate_memory(self) -> MemoryEstimate: ...

    async def start_workers(self) -> None: ...

    async def stop_workers(self) -> None:
        """They can be started again."""

    def dispatch(self) -> None: ...

    def fail_waiting(self, message: str) -> None: ...

    def hide_paths(self, message: str) -> str: ...


class Residency:
    """`calls` are the model's open ones. Each reaches its scheduler through `add`, and leaves by `remove`."""

    def __init__(
        self,
        model: OnDemandWorkers,
        options: WorkerOptions,
        scheduler: RequestScheduler,
        calls: Mapping[int, OpenCall],
    ) -> None:
        self.name = options.name
        self.stage = UNLOADED
        self.footprint = Footprint()
        self.loads = 0
        self.asked_s = self.used_s = 0.0
        self.is_draining = False
        self._model = model
        self._options = options
        self._pool = options.memory or MemoryPool()
        self._scheduler = scheduler
        self._calls = calls
        # Whether calls wait for the whole load, which may yet be undone if a copy fails or it is too large.
        self.withholds_calls = self._pool.has_budget
        self._held = HeldCalls(scheduler)
        self._called_ids: set[int] = set()  # of the calls that other models made while it was not loaded
        self._is_started_by_model = False
        self._has_started = self._is_stopped = False
        self._load_demands = self._unload_demands = 0  # other than by calls
        self._decided = asyncio.Event()  # whether it gets room
        self._transition: asyncio.Task[None] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._admitted_s = self._loaded_s = self._load_duration_s = 0.0
        self.failure = ""  # of the last load on demand, for clients
        self._back_off_s = self._retry_s = 0.0

    @property
    def state(self) -> ModelState | None:
        """None: its workers' states tell."""
        if self._is_stopped or self.stage is LOADED:
            return None
        if not self._has_started:
            return ModelState.LOADING if self.withholds_calls else None
        if self.stage in (WAITING, LOADING):
            return ModelState.WAKING
        return ModelState.WAKE_FAILED if self.failure else ModelState.IDLE

    @property
    def is_serving(self) -> bool:
        return self.stage is LOADED and not self.is_draining

    def awaits_load(self, call: OpenCall) -> bool:
        return call in self._held or (self.stage is not LOADED and call.progress.execution is None)

    async def start(self, *, must_load: bool) -> None:
        """While the server starts, a model may stay idle. A later one has to show that it loads."""
        must_load = must_load or not self._pool.is_starting
        self._is_started_by_model = is_asked_by_model.get()
        await self._pool.join(self)
        if must_load or not self._options.residency.is_lazy:
            self._load_demands += must_load
            self._begin_wait()
            try:
                if await self._wait_for_room():
                    await self._load()
            finally:
                self._load_demands -= must_load
        self._has_started = True
        self._wake_if_wanted()

    async def wake(self) -> None:
        self._load_demands += 1
        try:
            self._retry_s, self.failure, loads = 0.0, "", self.loads
            while self.stage is not LOADED and self.loads == loads:
                if self._is_stopped or self.failure:
                    raise HandrailError(self.failure or SHUTTING_DOWN, ErrorCode.UNAVAILABLE)
                self._wake_if_wanted()
                await asyncio.sleep(POLL_S)
        finally:
            self._load_demands -= 1

    async def unload(self) -> None:
        """A load on demand that nothing waits for any more is given up, as it may never end."""
        self._unload_demands += 1
        try:
            while self.stage in (WAITING, LOADING, LOADED) and not self._is_stopped:
                is_unwanted = self.stage is LOADING and self._has_started and self.is_optional
                if is_unwanted or (self.stage is LOADED and self.busy_s is None):
                    self.evict()
                    break
                self.drain()
                await asyncio.sleep(POLL_S)
            if self.stage is UNLOADING:
                await self.wait_for_transition()
        finally:
            self._unload_demands -= 1
            self.resume()

    def cancel(self) -> None:
        """The model is stopping. An unload goes on, as it may be running the model's own clean-up."""
        if self._transition and self.stage is not UNLOADING and not self._is_stopped:
            self._transition.cancel()
        self._is_stopped = True
        self._decided.set()
        if self._idle_timer:
            self._idle_timer.cancel()

    async def wait_for_transition(self) -> None:
        if self._transition:
            await asyncio.wait([self._transition])

    async def leave(self) -> None:
        await self._pool.leave(self)

    def add(self, call: OpenCall) -> None:
        if self.stage is LOADED:
            (self._held if self.is_draining else self._scheduler).add(call)
            return
        self._pool.check_size(self)
        if time.monotonic() < self._retry_s:
            raise HandrailError(self.failure, ErrorCode.UNAVAILABLE)
        self._scheduler.add(call)
        if is_asked_by_model.get():
            self._called_ids.add(call.id)
        if self.stage is UNLOADED and self._has_started:
            self._wake()

    def remove(self, call: OpenCall) -> None:
        self.used_s = time.monotonic()
        self._called_ids.discard(call.id)
        self._held.remove(call)

    # What the pool and its budget see and do.

    @property
    def workers(self) -> Sequence[WorkerClient]:
        return self._model.clients

    def estimate(self) -> MemoryEstimate:
        return self._model.estimate_memory()

    @property
    def size_bytes(self) -> int:
        counted_bytes = self.footprint.counted_bytes
        return (
            counted_bytes if self.footprint.loaded_bytes else max(counted_bytes, self._pool.guess_bytes(self))
        )

    @property
    def is_size_known(self) -> bool:
        return bool(self.footprint.least_bytes)

    @property
    def is_growing(self) -> bool:
        return time.monotonic() - max(self._admitted_s, self.footprint.grown_s) < _STALL_S

    @property
    def is_optional(self) -> bool:
        return not (self._load_demands or (self._has_started and self._calls))

    @property
    def is_called(self) -> bool:
        return bool(self._called_ids) or (self._is_started_by_model and not self._has_started)

    @property
    def is_calling(self) -> bool:
        return any(client.is_asking for client in self._model.clients)

    @property
    def has_had_turn(self) -> bool:
        """A turn lasts as long as the load did, so that loading takes at most half of the time."""
        if self.stage is not LOADED:
            return False
        if (now_s := time.monotonic()) - self._loaded_s >= self._load_duration_s:
            return True
        return self.busy_s is None and now_s - self.used_s >= _PAUSE_S

    @property
    def busy_s(self) -> float | None:
        if self._scheduler.open_sequences:
            return time.monotonic() - self._loaded_s
        arrivals_s = (
            call.progress.arrived_ns / 1e9 for call in self._calls.values() if call not in self._held
        )
        return next((time.monotonic() - max(arrived_s, self._loaded_s) for arrived_s in arrivals_s), None)

    def admit(self) -> None:
        self.stage, self._admitted_s = LOADING, time.monotonic()
        self._decided.set()

    def turn_away(self) -> None:
        self.stage = UNLOADED
        self._decided.set()

    def drain(self) -> None:
        self.is_draining = self.stage is LOADED

    def resume(self) -> None:
        if self.is_draining and not self._unload_demands:
            self.is_draining = False
            self._held.release()
            self._model.dispatch()

    def evict(self) -> None:
        if not self._is_stopped:
            load = self._transition if self.stage is LOADING else None
            self.stage, self.withholds_calls, self.is_draining = UNLOADING, True, False
            self._held.release()
            if load:
                load.cancel()
            self._begin(partial(self._unload, load))

    def _begin(self, transition: Callable[[], Coroutine[Any, Any, None]]) -> None:
        # The workers outlive the request that woke them, and must not take on its caller or its id.
        self._transition = asyncio.create_task(transition(), context=Context())

    def _wake_if_wanted(self) -> None:
        is_wanted = self._calls or (self._load_demands and not self.failure)
        if is_wanted and self.stage is UNLOADED and self._has_started and not self._is_stopped:
            self._wake()

    def _wake(self) -> None:
        if not self._transition or self._transition.done() or self._transition is asyncio.current_task():
            self.withholds_calls = True
            self._begin_wait()
            self._begin(self._load_on_demand)

    def _begin_wait(self) -> None:
        self.stage, self.asked_s = WAITING, time.monotonic()
        self._decided.clear()

    async def _wait_for_room(self) -> bool:
        """False if nothing wants it any more."""
        timeout_s = self._options.queue.timeout_s
        try:
            self._pool.check_size(self)
            self._pool.request_room(self)
            async with asyncio.timeout(timeout_s or None):
                await self._decided.wait()
        except TimeoutError:
            if self.stage is WAITING:
                raise self._pool.lack_of_room(self, timeout_s) from None
        finally:
            if self.stage is WAITING:
                self.stage = UNLOADED
        if self._is_stopped:
            raise HandrailError(SHUTTING_DOWN, ErrorCode.UNAVAILABLE)
        return self.stage is LOADING

    async def _load(self) -> None:
        await self._model.start_workers()
        await self._pool.measure([self])
        self.footprint.end_load()
        self._pool.check_size(self)
        self.stage, self.withholds_calls = LOADED, False
        self.loads, self.failure, self._back_off_s = self.loads + 1, "", 0.0
        self._loaded_s = time.monotonic()
        self._load_duration_s = self._loaded_s - self._admitted_s
        if not self.is_optional:
            self.used_s = self._loaded_s
        self._model.dispatch()
        self._unload_when_idle()
        self._pool.rebalance()

    async def _load_on_demand(self) -> None:
        try:
            if await self._wait_for_room():
                await self._load()
                logger.info("Loaded '%s' in %.1f s.", self.name, self._load_duration_s)
        except Exception as error:
            await self._fail(reportable(error))
        self._wake_if_wanted()

    async def _fail(self, error: HandrailError) -> None:
        logger.error("%s", error)
        self.failure = self._model.hide_paths(error.message)
        self._model.fail_waiting(self.failure)
        if self.stage is LOADING:
            self._back_off_s = min(max(2 * self._back_off_s, _FIRST_BACK_OFF_S), _LONGEST_BACK_OFF_S)
            self._retry_s = time.monotonic() + self._back_off_s
            self.stage = UNLOADING
            await self._end_turn()

    async def _unload(self, cancelled_load: asyncio.Task[None] | None) -> None:
        if cancelled_load:
            await asyncio.wait([cancelled_load])
        await self._end_turn()
        logger.info("Unloaded '%s'.", self.name)
        self._wake_if_wanted()

    async def _end_turn(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        await self._model.stop_workers()
        self.footprint.end_turn()
        self.stage = UNLOADED
        self._pool.rebalance()

    def _unload_when_idle(self) -> None:
        if not (idle_s := self._options.residency.idle_unload_s) or self.stage is not LOADED:
            return
        if self._calls or self._scheduler.open_sequences:
            self.used_s = time.monotonic()
        if (left_s := max(self.used_s, self._loaded_s) + idle_s - time.monotonic()) <= 0:
            self.evict()
        else:
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(max(left_s, POLL_S), self._unload_when_idle, context=Context())
