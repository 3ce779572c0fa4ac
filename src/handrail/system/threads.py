"""Runs a call that cannot be interrupted, so that its caller can stop waiting for it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


def start_daemon(name: str, work: Callable[[], _T]) -> Future[_T]:
    """Not a ThreadPoolExecutor, whose threads the interpreter waits for as it exits."""
    outcome: Future[_T] = Future()
    outcome.set_running_or_notify_cancel()  # or a waiter's cancellation would make the result an error

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome
