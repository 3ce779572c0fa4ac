"""What a replica is sent. It answers with packets that each hold a tuple of `ReplicaProgress` and `Reply`."""

from dataclasses import dataclass, field

from handrail.core.access import KEYLESS, Caller
from handrail.core.phases import Phase, TokenCounts
from handrail.core.records import record
from handrail.core.requests import Request, TensorRequest


@record
@dataclass(frozen=True, slots=True)
class ReplicaCall:
    model: str
    version: int
    request: Request | None  # None: asks whether the model is ready
    adapter: str = ""  # to be loaded first
    caller: Caller = KEYLESS


@record
@dataclass(frozen=True, slots=True)
class ReplicaProgress:
    """All of a call's phases so far. Its times are on the clock of the replica's machine."""

    marks: tuple[tuple[Phase, int], ...] = ()
    tokens: TokenCounts | None = None
    sent_ns: int = field(default=0, compare=False)


def sequence_of(request: Request | None) -> str:
    """Empty if the request is in none. 7 and "7" are two sequences."""
    sequence_id = request.parameters.get("sequence_id") if isinstance(request, TensorRequest) else None
    return ascii(sequence_id) if sequence_id else ""
