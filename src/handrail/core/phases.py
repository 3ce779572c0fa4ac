"""What a request's time is spent on, and how a worker tells the front of that."""

from dataclasses import dataclass
from enum import Enum

from handrail.core.records import record


@record
class Phase(str, Enum):  # noqa: UP042 (a worker may run on Python 3.10)
    LOAD = "load"  # waiting for the model to load
    QUEUE = "queue"  # waiting for a worker, or for room in its engine
    PREPARE = "prepare"  # the chat template, tokenising, compiling a grammar
    MEDIA = "media"  # fetching, decoding and encoding pictures and video
    PREFILL = "prefill"
    DECODE = "decode"
    COMPUTE = "compute"  # all the work of a model that does not generate


@record
@dataclass(frozen=True, slots=True)
class TokenCounts:
    prompt: int = 0
    cached: int = 0  # of the prompt
    generated: int = 0

    def __add__(self, other: "TokenCounts") -> "TokenCounts":
        return TokenCounts(
            self.prompt + other.prompt, self.cached + other.cached, self.generated + other.generated
        )


@record
@dataclass(frozen=True, slots=True)
class CallReport:
    """Sent as things happen, since a call that is cancelled, or whose worker dies, has no last word."""

    call_id: int
    phase: Phase | None  # None: as the front has it
    since_ns: int  # on the monotonic clock, which a machine's processes share
    tokens: TokenCounts | None
