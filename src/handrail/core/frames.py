"""The conversation between the front process and a worker, over one socket pair.

The front sends Load, and the worker answers Loaded or Failure. Then each Batch is acknowledged by one
BatchTaken, and the front holds the next batch until then: that is how user code gets one call at a time.
Replies carry their call's id, so they may come in any order, before or after BatchTaken.
A worker's own questions go the other way: each Ask gets Replies with its id.
"""

from dataclasses import dataclass

from handrail.core.codec import record
from handrail.core.errors import ErrorCode
from handrail.core.events import Event, Readiness
from handrail.core.requests import Request
from handrail.core.specs import Acceleration, RuntimeSpec
from handrail.core.upstream import ChangeSeries, GenerateCalled, Question


@record
@dataclass(frozen=True, slots=True)
class Load:
    spec: RuntimeSpec
    aliases: dict[str, str]  # Hub id -> folder
    compat: bool = False
    acceleration: Acceleration | None = None


@record
@dataclass(frozen=True, slots=True)
class Batch:
    requests: dict[int, Request]  # by call id


@record
@dataclass(frozen=True, slots=True)
class Cancel:
    call_id: int


@record
@dataclass(frozen=True, slots=True)
class Stop:
    """Finish the running batch, close the runtime and exit."""


@record
@dataclass(frozen=True, slots=True)
class Loaded:
    details: dict[str, str]


@record
@dataclass(frozen=True, slots=True)
class Failure:
    message: str
    code: ErrorCode


@record
@dataclass(frozen=True, slots=True)
class Reply:
    call_id: int
    content: Event | Failure | None
    final: bool


@record
@dataclass(frozen=True, slots=True)
class BatchTaken:
    """The runtime can take another batch."""


@record
@dataclass(frozen=True, slots=True)
class Probe:
    """Answered by Readiness, even during a batch."""


@record
@dataclass(frozen=True, slots=True)
class Ask:
    ask_id: int
    question: Question


@record
@dataclass(frozen=True, slots=True)
class Withdraw:
    """Cancels an Ask, which still gets a final Reply."""

    ask_id: int


Notice = ChangeSeries | GenerateCalled
ToWorker = Load | Batch | Cancel | Probe | Reply | Stop
FromWorker = Loaded | Failure | Reply | BatchTaken | Readiness | Ask | Withdraw | Notice
