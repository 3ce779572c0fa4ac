"""A worker's life: load, take batches, close."""

import io
import logging
import os
import socket
import sys
import traceback
from typing import NoReturn

from handrail.core.errors import ErrorCode, HandrailError, internal_error
from handrail.core.frames import BatchTaken, Failure, Load, Loaded
from handrail.core.runtime import Call, Front, Runtime
from handrail.core.specs import HandlerSpec, TritonSpec
from handrail.runtimes import load_runtime
from handrail.runtimes.aliases import install_aliases
from handrail.runtimes.compat.hints import take_suggestion
from handrail.runtimes.compat.install import install_compat
from handrail.worker.link import Link

logger = logging.getLogger("handrail")

_IMPORT_REMEDY = "Name the package in the model's requirements.txt, in a version that fits the others there."


def main(descriptor: int) -> NoReturn:
    os.set_inheritable(descriptor, False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A print that the log's encoding cannot hold must not fail a request.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Hugging Face's container sets up the root logger in this way, and handlers count on it.
    logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(asctime)s %(levelname)s %(message)s")
    link = Link(socket.socket(fileno=descriptor))
    try:
        sys.exit(_serve(link))
    finally:
        # A thread of the user's can keep the interpreter alive for good, even after their own sys.exit().
        link.close()


def _serve(link: Link) -> int:
    runtime = _load(link.open(), link)
    if isinstance(runtime, Failure):
        link.send(runtime)
        return 1
    link.send(Loaded(runtime.details))
    while (calls := link.next_batch()) is not None:
        _execute(runtime, calls)
        link.send(BatchTaken())
    runtime.close()
    return 0


def _load(load: Load, front: Front) -> Runtime | Failure:
    try:
        if load.compat:
            install_compat(load.spec)
        # Second, and so outermost: what --compat reads of a model must come from its alias.
        install_aliases(load.aliases)
        return load_runtime(load.spec, front)
    except HandrailError as error:
        return Failure(error.message, error.code)
    except Exception as error:
        traceback.print_exc()
        message = f"{type(error).__name__}: {error}"
        if isinstance(load.spec, HandlerSpec | TritonSpec) and (hint := take_suggestion(_with_causes(error))):
            message = f"{message}\n{hint}"
        elif isinstance(load.spec, HandlerSpec | TritonSpec) and isinstance(error, ImportError):
            message = f"{message}. {_IMPORT_REMEDY}"
        return Failure(message, ErrorCode.USER_CODE)


def _with_causes(error: Exception) -> str:
    """Constructors often catch an error and raise their own in its place."""
    texts: dict[int, str] = {}
    cause: BaseException | None = error
    while cause is not None and id(cause) not in texts:
        texts[id(cause)] = str(cause)
        cause = cause.__cause__ or cause.__context__
    return "\n".join(texts.values())


def _execute(runtime: Runtime, calls: list[Call]) -> None:
    try:
        runtime.execute(calls)
    except Exception:
        logger.exception("A request failed inside Handrail.")
        for call in calls:
            call.fail(internal_error())
