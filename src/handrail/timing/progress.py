"""How far one call to a model has come, and how it spent its time.

Nothing here is ever in a cycle. A Struct that says so is quicker to make, and its fields are quicker to set.
"""

from collections.abc import Iterable, Iterator
from time import monotonic_ns
from typing import NamedTuple

import msgspec

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.phases import CallReport, Phase, TokenCounts
from handrail.core.requests import GenerationRequest

Mark = tuple[Phase, int]  # with the time at which it began


class Interval(NamedTuple):
    phase: Phase
    start_ns: int
    end_ns: int
    model: str


class Execution(msgspec.Struct, gc=False):
    """One batch, shared by the requests in it."""

    rows: int
    started_ns: int = msgspec.field(default_factory=monotonic_ns)
    is_counted: bool = False


class Progress(msgspec.Struct, eq=False, gc=False):
    """It is in the queue until its first mark."""

    rows: int = 1
    arrived_ns: int = msgspec.field(default_factory=monotonic_ns)
    execution: Execution | None = None  # None while it waits
    model: str = ""
    first_work: Phase = Phase.COMPUTE  # what it enters when a worker takes it
    marks: list[Mark] = []
    ended_ns: int = 0
    error: ErrorCode | None = None
    tokens: TokenCounts | None = None
    group: str = ""  # the calls of one group have the same prompt
    inner: "list[Progress] | None" = None  # the calls to other models that its own has waited for

    @property
    def phase(self) -> Phase:
        return self.marks[-1][0] if self.marks else Phase.QUEUE

    @property
    def first_token_s(self) -> float | None:
        times = (at_ns for phase, at_ns in self.marks if phase is Phase.DECODE)
        return None if (at_ns := next(times, None)) is None else (at_ns - self.arrived_ns) / 1e9

    def expect_generation(self, request: GenerationRequest) -> None:
        self.first_work, self.group = Phase.PREPARE, request.group.id if request.group else ""

    def enter(self, phase: Phase, at_ns: int = 0) -> None:
        if phase is not self.phase:
            self.marks.append((phase, at_ns or monotonic_ns()))

    def note(self, report: CallReport) -> None:
        if not self.ended_ns:
            self.enter(report.phase or self.phase, report.since_ns)
            self.tokens = report.tokens

    def end(self, error: HandrailError | None = None) -> None:
        self.ended_ns = monotonic_ns()
        if error:
            self.error = error.code

    def intervals(self, until_ns: int) -> Iterator[Interval]:
        """The latest first. The front may learn late that a worker began, so a later mark prevails."""
        for phase, at_ns in reversed([(Phase.QUEUE, self.arrived_ns), *self.marks]):
            if (at_ns := max(at_ns, self.arrived_ns)) < until_ns:
                own = Interval(phase, at_ns, until_ns, self.model)
                yield from _overlay(own, critical_path(self.inner, until_ns)) if self.inner else (own,)
                until_ns = at_ns


def critical_path(calls: Iterable[Progress], now_ns: int) -> list[Interval]:
    """The latest first. Where calls overlap, the time is that of the last to end: it held up the answer."""
    path: list[Interval] = []
    for call in sorted(calls, key=lambda call: (call.ended_ns or now_ns, call.arrived_ns), reverse=True):
        path += call.intervals(min(call.ended_ns or now_ns, path[-1].start_ns if path else now_ns))
    return path


def count_tokens(calls: Iterable[Progress]) -> TokenCounts | None:
    """A group's prompt counts once, and as cached only so far as none of its calls had to compute it."""
    groups: dict[object, TokenCounts] = {}
    for call in calls:
        if call.inner and (tokens := count_tokens(call.inner)):
            groups[id(call.inner)] = tokens
        if tokens := call.tokens:
            if other := groups.get(call.group):
                cached = min(tokens.cached, other.cached)
                tokens = TokenCounts(tokens.prompt, cached, tokens.generated + other.generated)
            groups[call.group or call] = tokens
    return sum(groups.values(), TokenCounts()) if groups else None


def _overlay(own: Interval, inner: Iterable[Interval]) -> Iterator[Interval]:
    """`own` fills the gaps between those that lie in it. Both come the latest first."""
    for one in inner:
        if one.end_ns > own.start_ns:
            if one.end_ns < own.end_ns:
                yield own._replace(start_ns=one.end_ns)
            own = own._replace(end_ns=max(one.start_ns, own.start_ns))
            yield one._replace(start_ns=own.end_ns)
    if own.start_ns < own.end_ns:
        yield own
