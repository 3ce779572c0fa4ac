"""`preserve_ordering`: responses leave in the order that their requests went to the instances."""

from collections import deque

from handrail.core.errors import HandrailError, reportable
from handrail.core.events import Event
from handrail.core.model import Sink


class _HeldResponse:
    """A sink for a model that is not decoupled, and so gives at most one response."""

    def __init__(self, sink: Sink, line: deque["_HeldResponse"]) -> None:
        self.is_in_line = self.has_ended = False
        self._sink = sink
        self._line = line
        self._response: Event | None = None
        self._error: HandrailError | None = None

    def send(self, event: Event) -> None:
        self._response = event

    def end(self, error: HandrailError | None) -> None:
        self.has_ended, self._error = True, error
        if not self.is_in_line:  # it never ran
            self._pass_on()
        while self._line and self._line[0].has_ended:
            self._line.popleft()._pass_on()

    def _pass_on(self) -> None:
        try:
            if self._response:
                self._sink.send(self._response)
        except Exception as error:
            self._error = reportable(error)
        self._sink.end(self._error)


class ResponseOrder:
    def __init__(self) -> None:
        self._line: deque[_HeldResponse] = deque()

    def gate(self, sink: Sink) -> Sink:
        return _HeldResponse(sink, self._line)

    def join(self, gated: Sink | None) -> None:
        """Its request has gone to an instance."""
        if isinstance(gated, _HeldResponse):
            gated.is_in_line = True
            self._line.append(gated)
