"""A model's calls to another model, which Triton names business logic scripting. A failure is a response."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from handrail.core.errors import ErrorCode
from handrail.core.events import Failure, Reply, TensorFault, TensorResult
from handrail.core.runtime import Front
from handrail.core.upstream import CallModel
from triton_python_backend_utils._errors import TritonError
from triton_python_backend_utils._responses import InferenceResponse
from triton_python_backend_utils._tensors import from_wire


class ResponseIterator:
    """A decoupled model's responses, as they come. All are kept, as a finished iterator can be run again."""

    def __init__(self) -> None:
        self._responses: list[InferenceResponse] = []
        self._position = 0
        self._has_ended = False
        self._changed = threading.Condition()
        self._withdraw: Callable[[], None] = lambda: None

    def __iter__(self) -> "ResponseIterator":
        with self._changed:
            if self._position > len(self._responses):  # it has raised StopIteration
                self._position = 0
        return self

    def __next__(self) -> InferenceResponse:
        with self._changed:
            self._changed.wait_for(lambda: self._has_ended or self._position < len(self._responses))
            self._position += 1
            if self._position > len(self._responses):
                raise StopIteration
            return self._responses[self._position - 1]

    def cancel(self) -> None:
        """Tells the callee, whose responses go on until it ends them."""
        if not self._has_ended:
            self._withdraw()

    def _receive(self, reply: Reply) -> None:
        with self._changed:
            if not self._has_ended:
                self._responses.append(_as_response(reply))
                is_last = isinstance(reply.content, TensorResult) and reply.content.is_last
                self._has_ended = reply.final or is_last
                self._changed.notify_all()


Outcome = InferenceResponse | ResponseIterator


def start_call(front: Front, call: CallModel) -> Future[Outcome]:
    """The future is done when the first response has come. Cancelling it cancels the call."""
    outcome: Future[Outcome] = Future()
    stream = ResponseIterator() if call.request.takes_stream else None

    def receive(reply: Reply) -> None:
        if stream and not outcome.cancelled():
            stream._receive(reply)
        if not outcome.done():
            with suppress(InvalidStateError):  # another thread has just cancelled it
                outcome.set_result(stream or _as_response(reply))

    withdraw = front.ask(call, receive)
    outcome.add_done_callback(lambda _: withdraw() if outcome.cancelled() else None)
    if stream:
        stream._withdraw = withdraw
    return outcome


def _as_response(reply: Reply) -> InferenceResponse:
    match reply.content:
        case TensorResult(outputs, parameters):
            return InferenceResponse(map(from_wire, outputs), parameters=parameters)
        case Failure(message, code) | TensorFault(message, code):
            # Triton tells a caller of no other code.
            shown = TritonError.CANCELLED if code is ErrorCode.CANCELLED else TritonError.INTERNAL
            return InferenceResponse(error=TritonError(message, shown))
    return InferenceResponse()  # the final flag came alone
