"""Keeps a number of requests open, and reads no further ahead than that."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from handrail.app.background import BackgroundLoop
from handrail.app.batch.requests import BatchWork
from handrail.core.errors import ErrorCode, HandrailError, reportable
from handrail.core.model import ModelInfo

_T = TypeVar("_T")

OPEN_BODIES = 64  # as many as the engine runs at once on a CPU
OPEN_FILES = 16  # clips are encoded in turn, and each one's wait for that counts against its timeout
_MAX_HELD_BYTES = 128 * 2**20


def answer_all(
    loop: BackgroundLoop,
    model: ModelInfo,
    inputs: Iterable[_T],
    prepare: Callable[[_T], BatchWork],
    most_open: int,
) -> Generator[tuple[_T, dict[str, Any]], None, None]:
    """Each input with its "answer" or its "error", as they end. Closing this cancels those that are open.

    `inputs` and `prepare` run on the caller's thread.
    """
    opened: dict[Future[Any], tuple[_T, int]] = {}
    ended: SimpleQueue[Future[Any]] = SimpleQueue()
    held_bytes = 0

    def take() -> tuple[_T, dict[str, Any]]:
        nonlocal held_bytes
        given, size = opened.pop(future := ended.get())
        held_bytes -= size
        loop.check_open()
        if (cause := future.exception()) is None:
            return given, {"answer": future.result()}
        error = reportable(cause)
        if error.code is ErrorCode.UNAVAILABLE and not loop.catalog.find(model.name).state.is_healthy:
            raise error  # no fault of this input's, and every other would get it too
        return given, {"error": error.message}

    try:
        with loop.noting_interrupt():
            for given in inputs:
                try:
                    work = prepare(given)
                except HandrailError as error:
                    yield given, {"error": error.message}
                else:
                    opened[future := loop.begin(work.answer)] = given, work.held_bytes
                    held_bytes += work.held_bytes
                    future.add_done_callback(ended.put)
                while len(opened) >= most_open or held_bytes >= _MAX_HELD_BYTES or not ended.empty():
                    yield take()
            while opened:
                yield take()
    finally:
        for future in opened:
            future.cancel()
