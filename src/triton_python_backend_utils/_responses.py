"""A response. Mistakes are reported where a model makes it, not when it is sent."""

from collections.abc import Iterable

from handrail.core.requests import Parameters
from triton_python_backend_utils._errors import TritonError
from triton_python_backend_utils._parameters import as_json, checked_parameters
from triton_python_backend_utils._tensors import Tensor, checked_tensors


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(f"The error of a response must be a TritonError, not {type(error).__name__}.")
        self._outputs = checked_tensors(output_tensors)
        self._error = error
        self._parameters = checked_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return list(self._outputs)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return as_json(self._parameters)
