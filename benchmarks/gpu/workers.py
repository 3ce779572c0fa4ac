"""The processes that hold the models. They prepare side by side, and all but one are stopped for a timing."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.context import BaseContext

import psutil  # type: ignore[import-untyped]

from benchmarks.gpu.workload import Figures

_prepared: list[tuple[ExitStack, Callable[[], Figures]]] = []  # in a worker, between its two calls for a row


def choose_context(modules: Iterable[str], device: str) -> BaseContext:
    """Forking saves each worker its imports, but an import may start CUDA, which a fork cannot then use."""
    context = get_context("forkserver" if device == "cpu" else "spawn")
    context.set_forkserver_preload([f"benchmarks.gpu.{module}" for module in modules])
    return context


class Worker:
    """Calls the functions of one of this package's modules."""

    def __init__(self, module: str, context: BaseContext) -> None:
        self._module = module
        self._pool = ProcessPoolExecutor(1, context)
        self._process = psutil.Process(self._pool.submit(os.getpid).result())
        self._begun: Future[None] = self._pool.submit(_call, module, "")

    def begin(self, function: str, *arguments: object) -> None:
        """Slow work that its rows will need."""
        self._begun = self._pool.submit(_call, self._module, function, *arguments)

    def prepare(self, limit_s: float, function: str, *arguments: object) -> None:
        self._begun.result(limit_s)
        self._pool.submit(_prepare, self._module, function, *arguments).result(limit_s)

    def measure(self, limit_s: float, others: Iterable["Worker"]) -> Figures:
        with ExitStack() as stopped:
            for process in (process for other in others for process in other._family()):
                stopped.enter_context(_suspended(process))
            return self._pool.submit(_measure).result(limit_s)

    def close(self) -> None:
        """The card has its memory back when this returns."""
        family = self._family()
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    end(process)
            _await_exit(family)
        self._pool.shutdown(cancel_futures=True)

    def _family(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []


def _await_exit(processes: list[psutil.Process], limit_s: float = 5) -> None:
    """Not psutil's own wait, which takes an orphan that nobody collects for a running process."""
    deadline = time.monotonic() + limit_s
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)


@contextmanager
def _suspended(process: psutil.Process) -> Iterator[None]:
    with suppress(psutil.NoSuchProcess):
        process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def _call(module: str, function: str, *arguments: object) -> None:
    """With no function, the module is only imported."""
    imported = import_module(f"benchmarks.gpu.{module}")
    if function:
        getattr(imported, function)(*arguments)


def _prepare(module: str, function: str, *arguments: object) -> None:
    from benchmarks.gpu.models import release_memory  # the parent has no use for torch

    release_memory()
    row, stack = contextmanager(getattr(import_module(f"benchmarks.gpu.{module}"), function)), ExitStack()
    _prepared.append((stack, stack.enter_context(row(*arguments))))


def _measure() -> Figures:
    stack, measure = _prepared.pop()
    with stack:
        return measure()
