"""A call as the request that `execute` sees, and the way from its responses back to the client."""

import triton_python_backend_utils as pb_utils
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import TensorFault, TensorResult
from handrail.core.requests import TensorRequest
from handrail.core.runtime import Call
from handrail.core.signature import RESERVED_PARAMETERS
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
        self._call = call
        self._output_names = output_names
        self._is_decoupled = is_decoupled

    def is_cancelled(self) -> bool:
        return self._call.cancelled

    def abandon(self, error: HandrailError) -> None:
        """End the request if it is still open. A thread that goes on sending then gets an exception."""
        with self._lock:
            self._is_closed = True
            self._call.fail(error)

    def _deliver(self, response: pb_utils.InferenceResponse | None, *, is_final: bool) -> None:
        if not self._is_decoupled and self._call.ended != (response is None):
            message = "A model that is not decoupled sends exactly one response to each request."
            raise pb_utils.TritonModelException(message)
        is_last = is_final or not self._is_decoupled
        if response is None:
            self._call.finish()
        elif (error := response.error()) is None:
            wanted = [to_wire(one) for one in response.output_tensors() if one.name() in self._output_names]
            result = TensorResult(tuple(wanted), response._parameters, is_last)
            (self._call.finish if is_last else self._call.send)(result)
        elif is_last:
            self._call.fail(HandrailError(error.message(), _ERROR_CODES[error.code()]))
        else:
            self._call.send(TensorFault(error.message(), _ERROR_CODES[error.code()]))


class ServedRequest(pb_utils.InferenceRequest):
    def __init__(self, call: Call, model_name: str, is_decoupled: bool) -> None:
        """HandrailError: the lengths inside a BYTES input are wrong."""
        request = call.request
        assert isinstance(request, TensorRequest)
        given = request.parameters
        starts = pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START if given.get("sequence_start") else 0
        ends = pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END if given.get("sequence_end") else 0
        sequence_id = given.get("sequence_id", 0)
        assert isinstance(sequence_id, int | str)
        super().__init__(
            request_id=request.request_id,
            correlation_id=sequence_id,
            inputs=map(from_wire, request.inputs),
            requested_output_names=request.output_names,
            model_name=model_name,
            flags=starts | ends,
            timeout=int(given.get("timeout", 0)),
            parameters={name: value for name, value in given.items() if name not in RESERVED_PARAMETERS},
        )
        self.sender = self._sender = CallSender(call, request.output_names, is_decoupled)
