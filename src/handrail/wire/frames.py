"""The frames between the front process and a worker.

The front sends Load, and the worker answers Loaded or Failure. The worker then runs each Batch in turn, and
acknowledges it with one BatchTaken before it reads the next: that is how user code gets one call at a time.
Replies carry their call's id, so they may come in any order, before or after BatchTaken.
A worker's own questions go the other way: each Ask gets Replies with its id.

Three sockets carry this, each in one direction. The worker's main thread reads Commands itself, which saves a
hand-over between threads, while another thread stays free for Interruptions. The third socket is for the
worker's frames, so that a failed write to a dying worker cannot lose its last words.
"""

from dataclasses import dataclass

from handrail.core.access import NO_KEY_SCOPE
from handrail.core.events import Failure, Readiness, Reply
from handrail.core.phases import CallReport
from handrail.core.records import record
from handrail.core.requests import Request
from handrail.core.specs import Acceleration, RuntimeSpec
from handrail.core.upstream import Notice, Question


@record
@dataclass(frozen=True, slots=True)
class Load:
    spec: RuntimeSpec
    aliases: dict[str, str]  # Hub id -> folder
    compat: bool = False
    acceleration: Acceleration | None = None


@record
@dataclass(slots=True)
class Batch:
    requests: dict[int, Request]  # by call id
    is_early: bool = False  # sent while another ran; if it is cancelled before its turn, it is not run
    scope: str | None = NO_KEY_SCOPE  # the `Caller.scope` of its requests; None if they differ


@record
@dataclass(frozen=True, slots=True)
class Cancel:
    call_id: int


@record
@dataclass(frozen=True, slots=True)
class Stop:
    """Finish the batches that were sent, close the runtime and exit."""


@record
@dataclass(frozen=True, slots=True)
class Loaded:
    details: dict[str, str]
    gpu_bytes: int | None = None  # None: it will use no GPU, and is not asked again


@record
@dataclass(frozen=True, slots=True)
class BatchTaken:
    """The runtime can take another batch."""


@record
@dataclass(frozen=True, slots=True)
class Retire:
    """The worker is to be stopped and replaced. It begins no early batch after its next BatchTaken."""

    fault: str  # what it did, as in "ran out of memory"


@record
@dataclass(frozen=True, slots=True)
class Probe:
    """Answered by Readiness, even during a batch."""


@record
@dataclass(frozen=True, slots=True)
class MeasureGpus:
    """Answered by GpuMemory, even during a batch."""


@record
@dataclass(frozen=True, slots=True)
class GpuMemory:
    reserved_bytes: int


@record
@dataclass(frozen=True, slots=True)
class Ask:
    ask_id: int
    question: Question
    scope: str | None = NO_KEY_SCOPE  # the `Caller.scope` in which to answer it


@record
@dataclass(frozen=True, slots=True)
class Withdraw:
    """Cancels an Ask, which still gets a final Reply."""

    ask_id: int


Command = Load | Batch | Stop
Interruption = Cancel | Probe | MeasureGpus | Reply
ToWorker = Command | Interruption
FromWorker = (
    Loaded
    | Failure
    | Reply
    | CallReport
    | BatchTaken
    | Retire
    | Readiness
    | GpuMemory
    | Ask
    | Withdraw
    | Notice
)
