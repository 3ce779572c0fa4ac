"""A call as the request that `execute` sees, and the way from its responses back to the client."""

import triton_python_backend_utils as pb_utils
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import TensorFault, TensorResult
from handrail.core.requests import Parameters, TensorRequest
from handrail.core.runtime import Call
from handrail.core.signature import RESERVED_PARAMETERS
from handrail.worker.faults import retire_if_gpu_failed
from triton_python_backend_utils._senders import refusal
from triton_python_backend_utils._tensors import from_wire, to_wire

_ERROR_CODES = {
    pb_utils.TritonError.UNKNOWN: ErrorCode.UNKNOWN,
    pb_utils.TritonError.INTERNAL: ErrorCode.INTERNAL,
    pb_utils.TritonError.NOT_FOUND: ErrorCode.NOT_FOUND,
    pb_utils.TritonError.INVALID_ARG: ErrorCode.INVALID,
    pb_utils.TritonError.UNAVAILABLE: ErrorCode.UNAVAILABLE,
    pb_utils.TritonError.UNSUPPORTED: ErrorCode.UNSUPPORTED,
    pb_utils.TritonError.ALREADY_EXISTS: ErrorCode.ALREADY_EXISTS,
    pb_utils.TritonError.CANCELLED: ErrorCode.CANCELLED,
}


class CallSender(pb_utils.InferenceResponseSender):
    def __init__(self, call: Call, output_names: tuple[str, ...], is_decoupled: bool) -> None:
        super().__init__()
        self.call = call
        self._output_names = output_names
        self._is_decoupled = is_decoupled
        self._has_responded = False

    def is_cancelled(self) -> bool:
        return self.call.cancelled

    def abandon(self, error: HandrailError) -> None:
        """End the request if it is still open. A thread that goes on sending then gets an exception."""
        with self._lock:
            self._is_closed = True
            self.call.fail(error)

    def _check_turn(self, response: pb_utils.InferenceResponse | None) -> None:
        if not self._is_decoupled:
            if response is not None and self._has_responded:
                raise refusal("Non-decoupled model cannot send more than one response.")
            if response is None and not self._has_responded:
                raise refusal("Non-decoupled model cannot send complete final before sending a response.")
        super()._check_turn(response)

    def _deliver(self, response: pb_utils.InferenceResponse | None, *, is_final: bool) -> None:
        self._has_responded = True
        is_last = is_final or not self._is_decoupled
        if response is None:
            self.call.finish()
        elif (error := response.error()) is None:
            wanted = [to_wire(one) for one in response._outputs if one._name in self._output_names]
            result = TensorResult(tuple(wanted), response._parameters, is_last)
            (self.call.finish if is_last else self.call.send)(result)
        else:
            retire_if_gpu_failed(message := error.message(), self.call)
            if is_last:
                self.call.fail(HandrailError(message, _ERROR_CODES[error.code()]))
            else:
                self.call.send(TensorFault(message, _ERROR_CODES[error.code()]))


class ServedRequest(pb_utils.InferenceRequest):
    _correlation_id: int | str = 0
    _model_version, _flags, _timeout_us = -1, 0, 0

    def __init__(self, call: Call, model_name: str, is_decoupled: bool) -> None:
        """HandrailError: the lengths inside a BYTES input are wrong."""
        request = call.request
        assert isinstance(request, TensorRequest)
        # The front has checked all that the constructor would.
        self._model_name, self._request_id = model_name, request.request_id
        self._inputs, self._output_names = list(map(from_wire, request.inputs)), request.output_names
        self._parameters = {}
        self.sender = self._sender = CallSender(call, request.output_names, is_decoupled)
        if request.parameters:
            self._take_parameters(request.parameters)

    @property
    def is_rescheduled(self) -> bool:
        return self._release_flags == pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE

    def _take_parameters(self, given: Parameters) -> None:
        starts = pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START if given.get("sequence_start") else 0
        ends = pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END if given.get("sequence_end") else 0
        sequence_id = given.get("sequence_id", 0)
        assert isinstance(sequence_id, int | str)
        self._correlation_id, self._flags = sequence_id, starts | ends
        self._timeout_us = int(given.get("timeout", 0))
        self._parameters = {name: value for name, value in given.items() if name not in RESERVED_PARAMETERS}
