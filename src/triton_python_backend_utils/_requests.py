"""A request: one that `execute` is given, or one that a model makes to call another."""

import asyncio
import operator
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from handrail.core.requests import Parameters, TensorRequest
from handrail.core.upstream import CallModel
from triton_python_backend_utils._calls import Outcome, start_call
from triton_python_backend_utils._errors import TritonModelException
from triton_python_backend_utils._host import Stage, front_for, is_batch_thread
from triton_python_backend_utils._parameters import as_json, checked_parameters
from triton_python_backend_utils._senders import InferenceResponseSender, RecordingSender
from triton_python_backend_utils._tensors import Tensor, checked_tensors, to_wire
from triton_python_backend_utils._text import as_text

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
TRITONSERVER_MEMORY_GPU = 0
TRITONSERVER_MEMORY_CPU = 1


@dataclass(frozen=True, slots=True)
class PreferredMemory:
    """Only a preference, in Triton too. Another model's outputs always come in host memory."""

    preferred_memory_type: int
    preferred_device_id: int = 0


class InferenceTrace:
    """That of a request which is not traced."""

    def get_context(self) -> None:
        return None


class InferenceRequest:
    _release_flags = TRITONSERVER_REQUEST_RELEASE_ALL

    def __init__(
        self,
        request_id: str | bytes = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] | None = None,
        requested_output_names: Iterable[str | bytes] | None = None,
        model_name: str | bytes | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        if inputs is None or requested_output_names is None or model_name is None:
            raise TypeError("InferenceRequest needs inputs, requested_output_names and model_name.")
        if isinstance(requested_output_names, str | bytes):
            raise TypeError("requested_output_names must be a list of names, not one str.")
        output_names = (as_text(name, "An output's name") for name in requested_output_names)
        self._output_names = tuple(dict.fromkeys(output_names))
        self._request_id = as_text(request_id, "request_id")
        self._model_name = as_text(model_name, "model_name")
        # index() turns NumPy's integers into Python's.
        self._correlation_id = (
            correlation_id if isinstance(correlation_id, str) else operator.index(correlation_id)
        )
        self._model_version = operator.index(model_version)
        self._flags = operator.index(flags)
        self._timeout_us = operator.index(timeout)
        self._inputs = checked_tensors(inputs)
        self._parameters = checked_parameters(parameters)
        self._sender: InferenceResponseSender | None = None

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def requested_output_names(self) -> set[str]:
        return set(self._output_names)

    def request_id(self) -> str:
        return self._request_id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = operator.index(flags)

    def timeout(self) -> int:
        return self._timeout_us

    def parameters(self) -> str:
        return as_json(self._parameters)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def set_release_flags(self, flags: int) -> None:
        if flags not in (TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE):
            raise TritonModelException(
                "A release flag is TRITONSERVER_REQUEST_RELEASE_ALL or ..._RESCHEDULE."
            )
        self._release_flags = flags

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            self._sender = RecordingSender()
        return self._sender

    def exec(self, decoupled: bool = False) -> Any:
        """Call the named model. Returns its response or, with `decoupled`, an iterator of them."""
        return self._start("InferenceRequest.exec()", decoupled, blocks_batch=is_batch_thread()).result()

    def async_exec(self, decoupled: bool = False) -> asyncio.Future[Any]:
        """The call starts now, and not when it is awaited."""
        loop = asyncio.get_running_loop()
        return asyncio.wrap_future(self._start("InferenceRequest.async_exec()", decoupled), loop=loop)

    def _start(self, feature: str, decoupled: bool, *, blocks_batch: bool = False) -> Future[Outcome]:
        front = front_for(feature, Stage.SERVING, rule="BLS is only supported during the 'execute' function.")
        reserved: Parameters = {
            "sequence_id": self._correlation_id,
            "sequence_start": bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
            "sequence_end": bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
            "timeout": self._timeout_us,
        }
        parameters = self._parameters | {name: value for name, value in reserved.items() if value}
        inputs = tuple(map(to_wire, self._inputs))
        request = TensorRequest(inputs, self._output_names, self._request_id, parameters, bool(decoupled))
        version = None if self._model_version == -1 else self._model_version
        return start_call(front, CallModel(self._model_name, version, request, blocks_batch))
