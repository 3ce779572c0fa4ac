"""Runs a download from the Hub so that it can be watched, and stopped with Ctrl-C."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, wait
from contextlib import suppress
from functools import partial
from typing import Any

from huggingface_hub import constants
from huggingface_hub.utils.tqdm import tqdm

from handrail.logs.lines import announce
from handrail.logs.progress import ProgressStep, step, watched_steps
from handrail.system.threads import start_daemon

_CHECK_EVERY_S = 0.05


class _Watchdog:
    """When the download has to show life again. The client makes its bars once it has listed the files."""

    def __init__(self, listing_s: float, silence_s: float) -> None:
        self.stopped = threading.Event()
        self._silence_s = silence_s
        self._last = (time.monotonic(), listing_s)

    def beat(self) -> None:
        if self.stopped.is_set():
            raise CancelledError
        self._last = (time.monotonic(), self._silence_s)

    def check(self) -> None:
        heard_at, allowed_s = self._last
        if time.monotonic() - heard_at > allowed_s:
            raise TimeoutError(f"no answer in {allowed_s:g} s")


def follow_download(
    repo_id: str, download: Callable[[type[tqdm]], str], listing_s: float, silence_s: float
) -> str:
    """`download` is given the class of its progress bars. By itself, it would wait for a listing for ever."""
    watchdog = _Watchdog(listing_s, silence_s)
    with step(f"Downloading {repo_id}") as current:
        try:
            # On this thread, the Hub's client would finish its files before it let an interrupt through.
            folder = start_daemon("download", partial(download, _bars(current, watchdog)))
            while not wait([folder], _CHECK_EVERY_S).done:
                watchdog.check()
        except (KeyboardInterrupt, TimeoutError):
            watchdog.stopped.set()
            with suppress(ImportError):
                from huggingface_hub.utils._xet import abort_xet_session

                abort_xet_session()  # type: ignore[no-untyped-call]
            raise
        return folder.result()


def _bars(current: ProgressStep, watchdog: _Watchdog) -> type[tqdm]:
    """With no command watching, they are the Hub's own, as a notebook expects."""
    is_watched, counting = watched_steps() is not None, threading.Lock()

    class Bar(tqdm):
        """The client makes one for files, one for bytes received and one for bytes written."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._bytes, self._counts_bytes = 0, is_watched and options.get("unit") == "B"
            options |= {"disable": True} if is_watched else {"delay": 0.5}  # nothing, if all is in the cache
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]
            watchdog.beat()

        def update(self, n: float | None = 1) -> Any:
            watchdog.beat()
            if self._counts_bytes and n:
                with counting:
                    if not current.done_bytes:
                        announce(f"{current.title} into {constants.HF_HUB_CACHE}.")
                    self._bytes += int(n)
                    current.done_bytes = max(current.done_bytes, self._bytes)
            return super().update(n)

        def refresh(self, *arguments: Any, **options: Any) -> Any:
            """The client calls this on the bar of bytes written whenever it adds a file's size."""
            if self._counts_bytes:
                current.total_bytes = max(current.total_bytes, self.total or 0)
            return super().refresh(*arguments, **options)

    return Bar
