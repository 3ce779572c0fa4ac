"""`--overlap`: gives each batch a thread, so that the next can begin while it waits in `generate()`.

It is never a default: by the time a server saw two requests share state, one might hold the other's data.
"""

import contextvars
import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from handrail.core.errors import cancelled_error, internal_error
from handrail.core.runtime import Call, Runtime
from handrail.patches.user_code_lock import UserCodeLock

MAX_OPEN_BATCHES = 64


class OverlappingRuntime:
    """A thread ends with its batch: an idle one would keep an OpenMP team, which slows the engine's."""

    def __init__(self, runtime: Runtime, code_lock: UserCodeLock) -> None:
        self.details = runtime.details
        self._runtime = runtime
        self._code_lock = code_lock
        self._slots = threading.Semaphore(MAX_OPEN_BATCHES)

    def execute(self, calls: Sequence[Call]) -> None:
        """Returns when the batch has ended or yielded the lock, so later requests wait in the front."""
        began = threading.Event()
        arguments = (self._run, calls, _torch_settings(), began)
        self._slots.acquire()
        threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()
        began.wait()
        with self._code_lock.held():
            pass

    def close(self) -> None:
        for _ in range(MAX_OPEN_BATCHES):
            self._slots.acquire()
        self._runtime.close()

    def _run(
        self, calls: Sequence[Call], settings: AbstractContextManager[None], began: threading.Event
    ) -> None:
        with self._code_lock.held():
            began.set()
            try:
                # A call that was failed to end a deadlock would otherwise run now, and begin the next one.
                if all(call.cancelled for call in calls):
                    for call in calls:
                        call.fail(cancelled_error())
                    return
                with settings:
                    self._runtime.execute(calls)
            except BaseException:  # even sys.exit(), which here would end only this thread
                logging.getLogger("handrail").exception("A request failed.")
                for call in calls:
                    call.fail(internal_error())
            finally:
                self._slots.release()


def _torch_settings() -> AbstractContextManager[None]:
    """torch keeps these for each thread, and constructors set them once for all requests."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return nullcontext()
    has_gradients, default_device = torch.is_grad_enabled(), torch.empty(0).device
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    modes = [torch.inference_mode()] if torch.is_inference_mode_enabled() else []
    if hasattr(torch, "get_autocast_dtype"):  # since torch 2.4
        modes += [torch.autocast(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]

    @contextmanager
    def applied() -> Iterator[None]:
        with ExitStack() as entered:
            for mode in modes:
                entered.enter_context(mode)
            torch.set_grad_enabled(has_gradients)
            if gpu is not None:
                torch.cuda.set_device(gpu)
            if default_device.type != "cpu":
                torch.set_default_device(default_device)
            yield

    return applied()
