"""Runs a download from the Hub so that it can be watched, and stopped with Ctrl-C."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from huggingface_hub import constants
from huggingface_hub.utils.tqdm import tqdm

from handrail.core.progress import Step, step, watched_steps


def follow_download(repo_id: str, download: Callable[[type[tqdm]], str]) -> str:
    """`download` is given the class of its progress bars."""
    stopped, executor = threading.Event(), ThreadPoolExecutor(1, "download")
    with step(f"Downloading {repo_id}") as current:
        try:
            # On this thread, the Hub's client would finish its files before it let an interrupt through.
            return executor.submit(download, _bars(current, stopped)).result()
        except KeyboardInterrupt:
            stopped.set()
            with suppress(ImportError):
                from huggingface_hub.utils._xet import abort_xet_session

                abort_xet_session()  # type: ignore[no-untyped-call]
            raise
        finally:
            executor.shutdown(wait=False)


def _bars(current: Step, stopped: threading.Event) -> type[tqdm]:
    """With no command watching, they are the Hub's own, as a notebook expects."""
    is_watched, counting = watched_steps() is not None, threading.Lock()

    class Bar(tqdm):
        """The client makes one for files, one for bytes received and one for bytes written."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._bytes, self._counts_bytes = 0, is_watched and options.get("unit") == "B"
            options |= {"disable": True} if is_watched else {"delay": 0.5}  # nothing, if all is in the cache
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> Any:
            if stopped.is_set():
                raise CancelledError
            if self._counts_bytes and n:
                with counting:
                    if not current.done_bytes:
                        print(f"{current.title} into {constants.HF_HUB_CACHE}.", file=sys.stderr, flush=True)
                    self._bytes += int(n)
                    current.done_bytes = max(current.done_bytes, self._bytes)
            return super().update(n)

        def refresh(self, *arguments: Any, **options: Any) -> Any:
            """The client calls this on the bar of bytes written whenever it adds a file's size."""
            if self._counts_bytes:
                current.total_bytes = max(current.total_bytes, self.total or 0)
            return super().refresh(*arguments, **options)

    return Bar
