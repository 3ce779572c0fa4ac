"""One client's request, as the sum of the calls that it made to models."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic_ns

import msgspec

from handrail.core.errors import ErrorCode
from handrail.core.phases import Phase, TokenCounts
from handrail.timing.progress import Progress, count_tokens, critical_path

_KEPT_CALLS = 1024  # an endless stream through an ensemble makes endless calls
_QUEUE = Phase.QUEUE  # as an enum's members are slow to look up


class RequestRecord(msgspec.Struct, eq=False, gc=False):
    """Every name in it is the server's own, and none is a client's text."""

    key: str = ""
    model: str = ""  # the one that was addressed, and not those that it calls
    adapter: str = ""
    calls: list[Progress] = []
    began_ns: int = msgspec.field(default_factory=monotonic_ns)
    # As of the last `measure`.
    phases: tuple[Phase, ...] = ()  # each once, in the order in which it first came
    times_ms: tuple[float, ...] = ()  # of each of those, and then the total
    tokens: TokenCounts | None = None

    @property
    def error(self) -> ErrorCode | None:
        """Of the first call to fail, after which the others are cancelled."""
        failed = (call for call in self.calls if call.error)
        first = min(failed, key=lambda call: call.ended_ns, default=None)
        return first.error if first else None

    def add(self, model_name: str, call: Progress) -> None:
        call.model = model_name
        self.calls.append(call)
        if not self.model:
            self.model = model_name
        elif not len(self.calls) % (2 * _KEPT_CALLS):
            self._forget_ended()

    def measure(self) -> None:
        now_ns, calls = monotonic_ns(), self.calls
        total_ns = now_ns - self.began_ns
        if len(calls) == 1 and len((call := calls[0]).marks) == 1 and call.execution and not call.inner:
            # Most requests, and the ones whose cost in the front counts.
            phase, at_ns = call.marks[0]
            queued_ns, worked_ns = at_ns - call.arrived_ns, (call.ended_ns or now_ns) - at_ns
            self.phases, self.tokens = (_QUEUE, phase), call.tokens
            self.times_ms = (queued_ns / 1e6, worked_ns / 1e6, total_ns / 1e6)
        elif calls:
            spent_ns = Counter[Phase]()
            for phase, start_ns, end_ns, _ in reversed(critical_path(calls, now_ns)):
                spent_ns[phase] += end_ns - start_ns
            self.phases, self.tokens = tuple(spent_ns), count_tokens(calls)
            self.times_ms = tuple(ns / 1e6 for ns in (*spent_ns.values(), total_ns))
        else:
            self.times_ms = (total_ns / 1e6,)

    def _forget_ended(self) -> None:
        """Their tokens stay. Their time lies within that of whatever keeps making them."""
        later = self.calls[_KEPT_CALLS:]
        ended = Progress(tokens=count_tokens(call for call in later if call.ended_ns))
        ended.ended_ns = ended.arrived_ns
        self.calls[_KEPT_CALLS:] = [ended, *(call for call in later if not call.ended_ns)]


# Of the request being served, if the work is any request's.
current_record: ContextVar[RequestRecord | None] = ContextVar("current_record", default=None)


def name_model(model_name: str, adapter: str | None = None) -> None:
    """For a model that passes a request on to others, or that may refuse it before it is queued."""
    if (record := current_record.get()) and record.model in ("", model_name):
        record.model, record.adapter = model_name, adapter or record.adapter


@contextmanager
def waiting_for_load(model_name: str) -> Iterator[None]:
    wait = Progress()
    wait.enter(Phase.LOAD, wait.arrived_ns)
    if record := current_record.get():
        record.add(model_name, wait)
    try:
        yield
    finally:
        wait.end()
