"""A request on its way through a model. Each ends in exactly one final reply or one error.

What the front makes for every request is a Struct, as those are built without running any Python.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from handrail.core.access import KEYLESS, NO_KEY_SCOPE, Caller
from handrail.core.errors import HandrailError, reportable
from handrail.core.events import Failure, Reply
from handrail.core.model import Sink
from handrail.core.requests import Request
from handrail.timing.progress import Progress


@dataclass(slots=True)
class ModelCounters:
    """Counts over all the workers that a model has had."""

    generate_calls: dict[str, int]
    restarts: int = 0
    timeouts: int = 0
    begun: int = 0
    waited_ns: int = 0
    logged_traceback: str = ""  # of the last load, if that failed
    usage: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # of past ones


class OpenCall(msgspec.Struct, eq=False):
    """With no sink, nobody waits for the reply, and it is made as one that has ended."""

    id: int
    request: Request
    progress: Progress
    scope: str | None = NO_KEY_SCOPE  # its `Caller.scope`
    sink: Sink | None = None
    on_end: Callable[["OpenCall", HandrailError | None], None] | None = None  # once; it is to end the sink
    is_answered: bool = False  # by the worker, in full: a caller that leaves now cancels nothing
    has_ended: bool = False
    caller: Caller = KEYLESS

    def deliver(self, reply: Reply) -> None:
        if self.has_ended:
            return
        assert self.sink
        self.is_answered, content = reply.final, reply.content
        if isinstance(content, Failure):
            self.end(HandrailError(content.message, content.code, content.exception_type))
            return
        try:
            if content is not None:
                self.sink.send(content)
        except Exception as error:  # one caller's fault must not break off the frames of the others
            self.end(reportable(error))
        if reply.final:
            self.end()

    def end(self, error: HandrailError | None = None) -> None:
        if not self.has_ended:
            self.has_ended = True
            assert self.on_end
            self.on_end(self, error)
