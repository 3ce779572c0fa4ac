"""The server around the model, if there is one. A worker holds one model, and sets `current` for it."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from types import FrameType

from handrail.core.events import Event, Failure, Reply
from handrail.core.runtime import Front
from handrail.core.upstream import Question
from triton_python_backend_utils._errors import TritonModelException


class Stage(Enum):
    """Each value completes "X cannot be used ..."."""

    COMPLETING_CONFIG = "while the model's config is being completed"
    LOADING = "before initialize() has returned"
    SERVING = "while the model is being served"
    FINALIZING = "in finalize()"


@dataclass(slots=True)
class BackendHost:
    front: Front
    model_dir: str
    log_levels: frozenset[int]
    write_log: Callable[[int, FrameType, str], None]  # takes the level, the caller and the message
    stage: Stage
    batch_threads: set[int] = field(default_factory=set)  # those that are inside `execute`


current: BackendHost | None = None


def front_for(feature: str, *stages: Stage, rule: str = "") -> Front:
    """The way to the server, for a feature that works only at those stages. `rule` opens the refusal."""
    if current is None:
        raise TritonModelException(f"{feature} needs a server; in a test, put a fake in its place.")
    if current.stage not in stages:
        raise TritonModelException(f"{rule} {feature} cannot be used {current.stage.value}.".lstrip())
    return current.front


def is_batch_thread() -> bool:
    return current is not None and threading.get_ident() in current.batch_threads


def wait_for_answer(front: Front, question: Question) -> Event | None:
    replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
    front.ask(question, replies.put)
    answer = replies.get().content
    if isinstance(answer, Failure):
        raise TritonModelException(answer.message)
    return answer
