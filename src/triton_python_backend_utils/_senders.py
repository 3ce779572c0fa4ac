"""The rules of a response sender, and the sender of a request that no server made."""

import threading
from abc import ABC, abstractmethod
from dataclasses import replace

from triton_python_backend_utils._errors import TritonModelException
from triton_python_backend_utils._responses import InferenceResponse
from triton_python_backend_utils._tensors import from_wire, to_wire

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


def refusal(cause: str) -> TritonModelException:
    return TritonModelException(f"Unable to send response. {cause}")


class InferenceResponseSender(ABC):
    """Takes responses and then the final flag, from any thread, during `execute` or after it."""

    def __init__(self) -> None:
        self._is_closed = False
        self._lock = threading.Lock()

    @abstractmethod
    def is_cancelled(self) -> bool: ...

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """The response's arrays may be reused as soon as this returns."""
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            raise refusal("Unsupported flag provided.")
        if response is None and not flags:
            raise TritonModelException(
                "Inference Response object must be provided when the response flags is set to zero."
            )
        if response is not None and not isinstance(response, InferenceResponse):
            raise TritonModelException(f"A sender takes an InferenceResponse, not {type(response).__name__}.")
        with self._lock:
            self._check_turn(response)
            self._deliver(response, is_final=bool(flags))
            self._is_closed = bool(flags)

    def _check_turn(self, response: InferenceResponse | None) -> None:
        if self._is_closed:
            raise refusal("Response sender has been closed.")

    @abstractmethod
    def _deliver(self, response: InferenceResponse | None, *, is_final: bool) -> None: ...


class RecordingSender(InferenceResponseSender):
    """Stands in for the client in a model's own tests. Triton has neither `cancel` nor `responses`."""

    def __init__(self) -> None:
        super().__init__()
        self._responses: list[InferenceResponse] = []
        self._ended = threading.Event()
        self._is_cancelled = False

    def is_cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> None:
        self._is_cancelled = True

    def responses(self, timeout_s: float = 10.0) -> list[InferenceResponse]:
        """Wait for the final flag. Each response is as it was when it was sent, with strings as bytes."""
        if not self._ended.wait(timeout_s):
            raise TimeoutError(f"The model sent no final flag in {timeout_s:g} s.")
        return list(self._responses)

    def _deliver(self, response: InferenceResponse | None, *, is_final: bool) -> None:
        if response is not None:
            sent = map(to_wire, response.output_tensors())
            copies = [from_wire(replace(tensor, data=bytearray(tensor.data))) for tensor in sent]
            self._responses.append(InferenceResponse(copies, response.error(), response._parameters))
        if is_final:
            self._ended.set()
