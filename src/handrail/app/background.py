"""Runs the models on an event loop in a thread of its own, for callers that are not coroutines.

It leaves the caller's process as it found it. So the loop is not uvloop's, which would take over SIGCHLD.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from handrail.app.manager import LocalModelManager
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event
from handrail.core.model import Catalog, ModelInfo
from handrail.core.requests import Request
from handrail.core.streams import stream
from handrail.repository.load_jobs import members_of

_T = TypeVar("_T")

_CLOSED = "The model has been closed."


def main_names(catalog: Catalog) -> list[str]:
    """Of the models that are no ensemble's members."""
    members = {name for model in catalog for name in members_of(model.info)}
    return list(dict.fromkeys(model.info.name for model in catalog if model.info.name not in members))


class BackgroundLoop:
    """Its public methods are for any thread but its own."""

    def __init__(self, manager: LocalModelManager) -> None:
        self.catalog = manager.catalog
        self.manager = manager
        self._process_id = os.getpid()
        self._loop = asyncio.new_event_loop()
        # A daemon, as Python waits for other threads before it runs the hook that would end this one.
        self._thread = threading.Thread(target=self._run, name="handrail", daemon=True)
        self._stopping = asyncio.Event()
        self._started: Future[None] = Future()
        self._ended = threading.Event()  # an interrupted `join` can take a running thread for ended
        self._admitting = threading.Lock()  # nothing may be handed to a loop that will not run it
        self._is_closed = False
        self._bridges: set[_ThreadBridge[Any]] = set()
        self._begun: set[Future[Any]] = set()
        self._was_interrupted = False  # its last wait was, so a worker may be busy for nobody

    def start(self) -> None:
        """Return when every model can answer. After a failure or Ctrl-C, no worker is left."""
        atexit.register(self.close)
        self._thread.start()
        try:
            self._started.result()
        except BaseException as error:
            self._was_interrupted = isinstance(error, KeyboardInterrupt)
            self.close()
            raise

    def submit(self, info: ModelInfo, request: Request) -> Generator[Event, None, None]:
        return self.iterate(lambda: stream(self.catalog.find(info.name, info.version), request))

    def iterate(self, begin: Callable[[], AsyncGenerator[_T, None]]) -> Generator[_T, None, None]:
        """What a generator yields on the loop. Closing this one, or Ctrl-C, cancels it."""
        self.check_open()  # a forked child may have the lock, with no thread to release it
        bridge = _ThreadBridge(begin)
        try:  # from before the work begins, as Ctrl-C may come at any line
            with self._admitting:
                self.check_open()
                self._was_interrupted = False
                self._bridges.add(bridge)
                self._call_soon(bridge.start)
            while arrival := bridge.arrivals.get():
                self._call_soon(bridge.room.release)
                yield arrival[0]
            if bridge.failure:
                raise bridge.failure
        except KeyboardInterrupt:
            self._was_interrupted = True
            raise
        finally:
            self._call_soon(bridge.cancel)
            self._bridges.discard(bridge)

    def begin(self, work: Callable[[], Coroutine[Any, Any, _T]]) -> Future[_T]:
        """Without waiting for it. Closing the loop cancels it."""
        self.check_open()
        with self._admitting:
            self.check_open()
            self._was_interrupted = False
            self._begun.add(future := asyncio.run_coroutine_threadsafe(work(), self._loop))
        future.add_done_callback(self._begun.discard)
        return future

    @contextmanager
    def noting_interrupt(self) -> Iterator[None]:
        """After Ctrl-C, `close` does not wait for a worker that is busy for nobody."""
        try:
            yield
        except KeyboardInterrupt:
            self._was_interrupted = True
            raise

    def check_open(self) -> None:
        if os.getpid() != self._process_id:
            raise HandrailError("The model belongs to the process that loaded it; load it again in this one.")
        if self._is_closed:
            raise HandrailError(_CLOSED, ErrorCode.UNAVAILABLE)

    def describe(self) -> str:
        def facts(kind: str, details: dict[str, str]) -> str:
            return "; ".join([kind, *(f"{name}: {value}" for name, value in details.items())])

        models = (f"{one.info.name} ({facts(one.info.kind.value, one.details)})" for one in self.catalog)
        return "(closed)" if self._is_closed else ", ".join(models)

    def ask_to_stop(self) -> None:
        """Takes no lock and does not wait, so the garbage collector may call it."""
        self._call_soon(self._stopping.set)

    def close(self) -> None:
        if os.getpid() != self._process_id:
            return
        self.ask_to_stop()
        try:
            self._ended.wait()
        except KeyboardInterrupt:
            self._call_soon(self.manager.kill)
            raise

    def _call_soon(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)

    def _run(self) -> None:
        self._loop.set_default_executor(_Executor(thread_name_prefix="handrail"))
        try:
            self._loop.run_until_complete(self._serve())
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        finally:
            self._loop.close()
            atexit.unregister(self.close)
            self._ended.set()

    async def _serve(self) -> None:
        starting = asyncio.create_task(self._start_models())
        await self._stopping.wait()
        with self._admitting:
            self._is_closed = True
        for bridge in self._bridges.copy():
            self._loop.call_soon(bridge.cancel)  # after its start, which may be waiting too
        for future in self._begun.copy():
            future.cancel()
        await asyncio.sleep(0)
        try:
            if starting.cancel():
                await asyncio.wait([starting])
            if self._was_interrupted:
                self.manager.kill()
            await self.manager.stop()
        finally:
            await _cancel_other_tasks()

    async def _start_models(self) -> None:
        try:
            await self.manager.start()
        except Exception as error:
            self._started.set_exception(error)
        else:
            self._started.set_result(None)


class _ThreadBridge(Generic[_T]):
    """Copies a generator's items for another thread. Its methods are called on the loop."""

    def __init__(self, begin: Callable[[], AsyncGenerator[_T, None]]) -> None:
        self.arrivals: SimpleQueue[tuple[_T] | None] = SimpleQueue()  # None comes last
        # It keeps only just ahead of its reader, so that a model's bound on unread responses still holds.
        self.room = asyncio.Semaphore()
        self.failure: BaseException | None = None
        self._begin = begin
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._copy())
        self._task.add_done_callback(self._end)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _copy(self) -> None:
        async with aclosing(self._begin()) as items:
            async for item in items:
                self.arrivals.put((item,))
                await self.room.acquire()

    def _end(self, task: asyncio.Task[None]) -> None:
        self.failure = HandrailError(_CLOSED, ErrorCode.UNAVAILABLE) if task.cancelled() else task.exception()
        self.arrivals.put(None)


async def _cancel_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


class _Executor(ThreadPoolExecutor):
    """A pool refuses work once the main thread has ended, and workers have yet to be stopped then."""

    def submit(self, work: Callable[..., _T], /, *arguments: Any, **options: Any) -> Future[_T]:
        with suppress(RuntimeError):
            return super().submit(work, *arguments, **options)
        outcome: Future[_T] = Future()
        try:
            outcome.set_result(work(*arguments, **options))
        except Exception as error:
            outcome.set_exception(error)
        return outcome
