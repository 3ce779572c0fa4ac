"""A call as the request that `execute` sees, and the way from its response back to the client."""

import json
import threading

import triton_python_backend_utils as pb_utils
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import TensorResult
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


class ResponseSender:
    """Takes one response and then the final flag, from any thread, during `execute` or after it."""

    def __init__(self, call: Call, output_names: tuple[str, ...]) -> None:
        self._call = call
        self._output_names = output_names
        self._answered = False
        self._closed = False
        self._lock = threading.Lock()

    def is_cancelled(self) -> bool:
        return self._call.cancelled

    def send(self, response: pb_utils.InferenceResponse | None = None, flags: int = 0) -> None:
        with self._lock:
            if problem := self._misuse(response, flags):
                raise pb_utils.TritonModelException(problem)
            self._answered, self._closed = True, bool(flags)
            if response is None:
                self._call.finish()
            elif error := response.error():
                self._call.fail(HandrailError(error.message(), _ERROR_CODES[error.code()]))
            elif flags:
                self._call.finish(self._result(response))
            else:
                self._call.send(self._result(response))

    def _misuse(self, response: object, flags: int) -> str | None:
        if flags not in (0, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            return "The only flag of a response is TRITONSERVER_RESPONSE_COMPLETE_FINAL."
        if response is not None and not isinstance(response, pb_utils.InferenceResponse):
            return f"A sender takes an InferenceResponse, not {type(response).__name__}."
        if self._closed:
            return "This request has had its final response."
        if response is None and not flags:
            return "A sender needs a response, the final flag, or both."
        if self._answered != (response is None):
            return "A model that is not decoupled sends exactly one response to each request."
        return None

    def _result(self, response: pb_utils.InferenceResponse) -> TensorResult:
        wanted = (tensor for tensor in response.output_tensors() if tensor.name() in self._output_names)
        return TensorResult(tuple(map(to_wire, wanted)), json.loads(response.parameters()))


class ServedRequest(pb_utils.InferenceRequest):
    def __init__(self, call: Call, model_name: str) -> None:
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
        self._sender = ResponseSender(call, request.output_names)

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled()

    def get_response_sender(self) -> ResponseSender:
        return self._sender
