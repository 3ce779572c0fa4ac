"""A worker's life: load, take batches, close."""

import atexit
import io
import logging
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Failure
from handrail.core.runtime import Call, Front, Runtime
from handrail.core.shortages import is_disk_full, is_out_of_memory
from handrail.core.specs import Acceleration, HandlerSpec, RuntimeSpec, TritonSpec
from handrail.patches.aliases import install_aliases
from handrail.patches.compat.hints import note_pin, take_remedy
from handrail.patches.compat.install import install_compat
from handrail.patches.overlap import OverlappingRuntime
from handrail.patches.scopes import ScopedRuntime, Scopes
from handrail.patches.user_code_lock import UserCodeLock
from handrail.wire.frames import Load, Loaded
from handrail.worker.channel import FrontChannel
from handrail.worker.faults import failure_for
from handrail.worker.gpu_memory import gpu_bytes
from handrail.worker.runtimes import load_runtime

_IMPORT_REMEDY = "Name the package in the model's requirements.txt, in a version that fits the others there."


def main(descriptors: list[int]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A print that the log's encoding cannot hold must not fail a request.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Hugging Face's container sets up the root logger in this way, and handlers count on it.
    logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(asctime)s %(levelname)s %(message)s")
    # The Hub's client would log every optional file that it looks for, as a 404 that reads like a fault.
    logging.getLogger("httpx2").setLevel(logging.WARNING)
    scopes = Scopes()
    channel = FrontChannel(descriptors, scopes)
    try:
        sys.exit(_serve(channel, scopes))
    finally:
        # A thread of the user's can keep the interpreter alive for good, even after their own sys.exit().
        channel.close()


def _serve(channel: FrontChannel, scopes: Scopes) -> int:
    load, has_closed = channel.open(), threading.Event()
    if not isinstance(load.spec, HandlerSpec | TritonSpec):
        atexit.register(_skip_teardown, has_closed)  # before the libraries' own, and so run after them
    loaded = _load(load, channel, scopes)
    if isinstance(loaded, Failure):
        channel.send(loaded)
        return 1
    runtime, details = loaded
    channel.send(Loaded(details, gpu_bytes()))
    while (calls := channel.next_batch()) is not None:
        _execute(runtime, calls)
        channel.end_batch()
    runtime.close()
    has_closed.set()
    return 0


def _skip_teardown(has_closed: threading.Event) -> None:
    """Freeing torch's modules is slow, and Triton 3.9 would list those that `gc.freeze` keeps as leaks."""
    if has_closed.is_set():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _load(load: Load, front: Front, scopes: Scopes) -> tuple[Runtime, dict[str, str]] | Failure:
    try:
        if isinstance(load.spec, HandlerSpec | TritonSpec):
            note_pin(Path(load.spec.model_folder))
        if load.compat:
            install_compat(load.spec)
        # Second, and so outermost: what --compat reads of a model must come from its alias.
        install_aliases(load.aliases)
        if load.acceleration:
            return _load_accelerated(load.spec, load.acceleration, front, scopes)
        runtime = ScopedRuntime(load_runtime(load.spec, front), scopes)
        return runtime, runtime.details
    except HandrailError as error:
        return Failure(_shortage(error) + error.message, error.code)
    except Exception as error:
        message = f"{_shortage(error)}{type(error).__name__}: {error}"
        if isinstance(load.spec, HandlerSpec | TritonSpec) and (hint := take_remedy(error)):
            message = f"{message}\n{hint}"
        elif isinstance(load.spec, HandlerSpec | TritonSpec) and isinstance(error, ImportError):
            message = f"{message}. {_IMPORT_REMEDY}"
        return Failure(message, ErrorCode.USER_CODE, traceback.format_exc())


def _shortage(error: Exception) -> str:
    """To open a message."""
    if is_disk_full(error):
        return "the disk is full. "
    return "it ran out of memory. " if is_out_of_memory(error) else ""


def _load_accelerated(
    spec: RuntimeSpec, acceleration: Acceleration, front: Front, scopes: Scopes
) -> tuple[Runtime, dict[str, str]]:
    from handrail.patches.accelerate.install import install_accelerator

    code_lock = UserCodeLock()
    accelerator = install_accelerator(acceleration, front, code_lock, scopes)
    runtime = ScopedRuntime(load_runtime(spec, front), scopes)
    accelerator.prepare()
    details = runtime.details | accelerator.details
    return OverlappingRuntime(runtime, code_lock) if acceleration.overlaps else runtime, details


def _execute(runtime: Runtime, calls: list[Call]) -> None:
    try:
        runtime.execute(calls)
    except Exception as error:
        failure = failure_for(error, calls[0])
        for call in calls:
            call.fail(failure)
