"""The calls that come while a model is drained. Its scheduler does not see them until they are released."""

from handrail.core.errors import ErrorCode, HandrailError
from handrail.supervisor.calls import OpenCall
from handrail.supervisor.scheduler import RequestScheduler
from handrail.supervisor.upstream import is_asked_by_model


class HeldCalls:
    def __init__(self, scheduler: RequestScheduler) -> None:
        self._scheduler = scheduler
        self._calls: dict[int, OpenCall] = {}

    def __contains__(self, call: OpenCall) -> bool:
        return call.id in self._calls

    def add(self, call: OpenCall) -> None:
        """One without which begun work cannot end is not held: another model's, or an open sequence's."""
        if is_asked_by_model.get() or self._scheduler.sequence_of(call) in self._scheduler.open_sequences:
            self._scheduler.add(call)
        else:
            self._calls[call.id] = call

    def remove(self, call: OpenCall) -> None:
        if self._calls.pop(call.id, None) is None:
            self._scheduler.remove(call)
        elif sequence := self._scheduler.sequence_of(call):  # it must not go on with a request left out
            message = f"The sequence {sequence!r} has ended: one of its requests was cancelled."
            for other in self._calls.values():
                if self._scheduler.sequence_of(other) == sequence:
                    other.end(HandrailError(message, ErrorCode.CANCELLED))

    def release(self) -> None:
        calls, self._calls = self._calls, {}
        for call in (call for call in calls.values() if not call.has_ended):
            try:
                self._scheduler.add(call)
            except HandrailError as error:
                call.end(error)
