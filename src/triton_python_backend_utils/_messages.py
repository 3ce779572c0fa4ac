"""Requests and responses. Mistakes are reported where a model makes them, not when they are sent."""

import json
from collections.abc import Iterable
from typing import Any

from handrail.core.requests import Parameters
from triton_python_backend_utils._errors import TritonError, TritonModelException, unsupported
from triton_python_backend_utils._tensors import Tensor


class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] | None = None,
        requested_output_names: Iterable[str] | None = None,
        model_name: str | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: object = None,
        trace: object = None,
        parameters: Parameters | None = None,
    ) -> None:
        """The model's name and version, the memory and the trace matter only to `exec`, which is refused."""
        if inputs is None or requested_output_names is None or model_name is None:
            raise TypeError("InferenceRequest needs inputs, requested_output_names and model_name.")
        self._request_id = request_id
        self._correlation_id = correlation_id
        self._inputs = _checked_tensors(inputs)
        self._output_names = set(requested_output_names)
        self._flags = flags
        self._timeout_us = timeout
        self._parameters = _checked_parameters(parameters)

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
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout_us

    def parameters(self) -> str:
        return _as_json(self._parameters)

    def is_cancelled(self) -> bool:
        return False

    def get_response_sender(self) -> Any:
        raise TritonModelException("Only a request that came from a client has a response sender.")

    exec = unsupported("calls between models (InferenceRequest.exec)")
    async_exec = unsupported("calls between models (InferenceRequest.async_exec)")
    trace = unsupported("tracing (InferenceRequest.trace)")
    set_release_flags = unsupported("rescheduling (InferenceRequest.set_release_flags)")


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(f"The error of a response must be a TritonError, not {type(error).__name__}.")
        self._outputs = _checked_tensors(output_tensors)
        self._error = error
        self._parameters = _checked_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return list(self._outputs)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return _as_json(self._parameters)


def _checked_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    checked = list(tensors)
    for tensor in checked:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(f"Expected a list of Tensors, but it holds {type(tensor).__name__}.")
    return checked


def _checked_parameters(parameters: Parameters | None) -> Parameters:
    checked = dict(parameters or {})
    for name, value in checked.items():
        if not (isinstance(name, str) and isinstance(value, str | int | float)):
            raise TritonModelException(f"The parameter {name!r} must map a str to a str, number or bool.")
    return checked


def _as_json(parameters: Parameters) -> str:
    return json.dumps(parameters, separators=(",", ":"), ensure_ascii=False)
