"""Keeps a number of requests open, and reads no further ahead than that."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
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

    `inputs` and `prepare` run on the caller's thread. An input that the model turns away, as a full queue
    does, may have been crowded out by the job's others, so it is sent once more, alone.
    """
    opened: dict[Future[Any], tuple[_T, BatchWork]] = {}
    ended: SimpleQueue[Future[Any]] = SimpleQueue()
    turned_away: deque[tuple[_T, BatchWork]] = deque()
    held_bytes = 0

    def begin(given: _T, work: BatchWork) -> None:
        nonlocal held_bytes
        opened[future := loop.begin(work.answer)] = given, work
        held_bytes += work.held_bytes
        future.add_done_callback(ended.put)

    def take() -> Iterator[tuple[_T, dict[str, Any]]]:
        nonlocal held_bytes
        if is_last_try := not opened:
            begin(*turned_away.popleft())
        given, work = opened.pop(future := ended.get())
        held_bytes -= work.held_bytes
        loop.check_open()
        if (cause := future.exception()) is None:
            yield given, {"answer": future.result()}
            return
        error = reportable(cause)
        if error.code is ErrorCode.UNAVAILABLE and not loop.catalog.find(model.name).state.is_healthy:
            raise error  # no fault of this input's, and every other would get it too
        if error.code in (ErrorCode.UNAVAILABLE, ErrorCode.OVERLOADED) and not is_last_try:
            turned_away.append((given, work))
        else:
            yield given, {"error": error.message}

    try:
        with loop.noting_interrupt():
            for given in inputs:
                try:
                    work = prepare(given)
                except HandrailError as error:
                    yield given, {"error": error.message}
                else:
                    begin(given, work)
                while (
                    turned_away or len(opened) >= most_open or held_bytes >= _MAX_HELD_BYTES or ended.qsize()
                ):
                    yield from take()
            while opened or turned_away:
                yield from take()
    finally:
        for future in opened:
            future.cancel()
