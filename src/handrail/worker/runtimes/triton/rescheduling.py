"""What becomes of a request when `execute` has returned: a model may have it run again."""

from handrail.core.errors import ErrorCode, HandrailError, cancelled_error
from handrail.core.requests import TensorRequest
from handrail.core.runtime import Call, Front
from handrail.core.upstream import Release
from handrail.worker.runtimes.triton.requests import CallSender, ServedRequest

_NOT_CONFIGURED = (
    "Request is released with TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, while the model is not configured to "
    "handle such release flag. Set iterative_sequence in its sequence_batching."
)


class Rescheduler:
    def __init__(self, front: Front, is_iterative: bool) -> None:
        self._front = front
        self._is_iterative = is_iterative
        self._senders: dict[int | str, CallSender] = {}  # of the requests that will run again
        self._last_steps: set[int | str] = set()  # those that were cancelled before this batch began

    def resume(self, requests: list[ServedRequest]) -> None:
        """A later step answers through the sender of the first, which the model may have kept."""
        for request in requests:
            if sender := self._senders.pop(request.correlation_id(), None):
                request.sender.call.finish()
                request.sender = request._sender = sender
                if sender.is_cancelled():
                    self._last_steps.add(request.correlation_id())

    def refuse(self, call: Call) -> None:
        """It never reached the model, but has taken a slot."""
        assert isinstance(call.request, TensorRequest)
        sequence_id = call.request.parameters.get("sequence_id")
        if self._is_iterative and isinstance(sequence_id, int | str):
            self._front.tell(Release(sequence_id, runs_again=False))

    def release(self, requests: list[ServedRequest]) -> None:
        for request in requests:
            if self._is_iterative and request.correlation_id():
                self._end_step(request)
            elif request.is_rescheduled and self._is_iterative:  # a warm-up, or the filler of an empty slot
                request.sender.call.finish()
            elif request.is_rescheduled:
                request.sender.abandon(HandrailError(_NOT_CONFIGURED, ErrorCode.USER_CODE))

    def _end_step(self, request: ServedRequest) -> None:
        sender, sequence_id = request.sender, request.correlation_id()
        if request.is_rescheduled and sequence_id in self._last_steps:
            sender.abandon(cancelled_error())
        self._last_steps.discard(sequence_id)
        if runs_again := request.is_rescheduled and not sender.call.ended:
            self._senders[sequence_id] = sender
        self._front.tell(Release(sequence_id, runs_again))
