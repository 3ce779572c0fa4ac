"""The seam inside a worker: a runtime is given calls, and ends each of them exactly once."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import monotonic_ns
from typing import Protocol

from handrail.core.access import NO_KEY_SCOPE
from handrail.core.errors import HandrailError
from handrail.core.events import Event, Failure, Reply
from handrail.core.phases import CallReport, Phase, TokenCounts
from handrail.core.requests import Request
from handrail.core.upstream import Notice, Question

_TOKEN_REPORT_NS = 10**8  # between the reports of a call whose tokens alone have changed


class Call:
    """One request and the way back to its client. Any thread may use it.

    An event is serialised before `send` or `finish` returns, so its buffers may be reused afterwards.
    Whatever is sent after the call has ended is dropped.
    """

    # Most calls never report, so these cost them nothing.
    _phase: Phase | None = None
    _tokens: TokenCounts | None = None
    _has_untold_tokens = False
    _told_ns = 0

    def __init__(
        self,
        call_id: int,
        request: Request,
        deliver: Callable[[Reply], None],
        scope: str | None = NO_KEY_SCOPE,
        retire_worker: Callable[[str], None] = lambda fault: None,
        tell: Callable[[CallReport], None] = lambda report: None,
        gathering: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.request = request
        self.scope = scope  # the `Caller.scope` of its batch
        self.retire_worker = retire_worker  # has it replaced, once its open calls have ended
        # Within it, what this thread sends for any call leaves in one write. Buffers must last until then.
        self.gathering = gathering
        self.cancelled = False  # the client has gone; the call must still be ended
        self.ended = False
        # Set when `execute` will return before any more of the user's code runs. The last reply may then wait
        # for that, which saves a write and a wake-up.
        self.ends_with_batch = False
        self._id = call_id
        self._deliver = deliver
        self._tell = tell
        self._lock = threading.Lock()

    def send(self, event: Event) -> None:
        self._reply(event, final=False)

    def finish(self, event: Event | None = None) -> None:
        self._reply(event, final=True)

    def fail(self, error: HandrailError) -> None:
        self._reply(Failure(error.message, error.code, exception_type=error.exception_type), final=True)

    def enter(self, phase: Phase, since_ns: int = 0) -> None:
        """What its time goes to, from now or from a moment ago. Cheap if nothing changes."""
        if phase is not self._phase:
            with self._lock:
                self._phase = phase
                self._report(since_ns)

    def postpone_tokens(self) -> None:
        """Those counted in the next moment are told with the next phase or the end, which saves a frame."""
        self._told_ns = monotonic_ns()

    def count_tokens(self, *, prompt: int = 0, cached: int = 0, generated: int = 0) -> None:
        """They add up."""
        with self._lock:
            more = TokenCounts(prompt, cached, generated)
            self._tokens, self._has_untold_tokens = more + self._tokens if self._tokens else more, True
            if monotonic_ns() - self._told_ns >= _TOKEN_REPORT_NS:
                self._report()

    def _report(self, since_ns: int = 0) -> None:
        if not self.ended:
            self._told_ns, self._has_untold_tokens = monotonic_ns(), False
            self._tell(CallReport(self._id, self._phase, since_ns or self._told_ns, self._tokens))

    def _reply(self, content: Event | Failure | None, *, final: bool) -> None:
        with self._lock:
            if not self.ended:
                if final and self._has_untold_tokens:
                    self._report()
                self._deliver(Reply(self._id, content, final))
                self.ended = final


class Front(Protocol):
    """The front process, as a runtime sees it. Any thread may use it, also while loading."""

    def tell(self, notice: Notice) -> None: ...

    def ask(self, question: Question, deliver: Callable[[Reply], None]) -> Callable[[], None]:
        """Returns a function that cancels it. `deliver` runs on the link's thread, and must not block."""

    def answer_probes(self, is_ready: Callable[[], bool]) -> None:
        """From now on, a check of readiness calls this, on a thread of its own."""


class Runtime(Protocol):
    """Loaded, run and closed on the worker's main thread."""

    @property
    def details(self) -> dict[str, str]:
        """Facts for the start-up summary."""

    def execute(self, calls: Sequence[Call]) -> None:
        """Take a batch. Calls may outlive this; the next batch comes when it returns."""

    def close(self) -> None: ...
