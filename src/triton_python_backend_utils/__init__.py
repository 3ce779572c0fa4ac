"""The module that a Triton `model.py` imports. It needs no server, so a model's own tests can use it too.

Names, arguments and their order are Triton's.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from handrail.core.tensors import ELEMENT_FORMATS
from triton_python_backend_utils._errors import TritonError, TritonModelException
from triton_python_backend_utils._logger import Logger
from triton_python_backend_utils._messages import InferenceRequest, InferenceResponse
from triton_python_backend_utils._tensors import Tensor

__all__ = [
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_END",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_START",
    "TRITONSERVER_RESPONSE_COMPLETE_FINAL",
    "TRITON_STRING_TO_NUMPY",
    "InferenceRequest",
    "InferenceResponse",
    "Logger",
    "Tensor",
    "TritonError",
    "TritonModelException",
    "get_input_config_by_name",
    "get_input_tensor_by_name",
    "get_model_dir",
    "get_output_config_by_name",
    "get_output_tensor_by_name",
    "triton_string_to_numpy",
    "using_decoupled_model_transaction_policy",
]

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2

TRITON_STRING_TO_NUMPY: dict[str, type] = {
    # By way of `.str`: on Linux the letter "q" alone gives np.longlong, which is not np.int64.
    **{f"TYPE_{name}": np.dtype(np.dtype(letter).str).type for name, letter in ELEMENT_FORMATS.items()},
    "TYPE_BOOL": bool,
    "TYPE_STRING": np.object_,
}

_UNSUPPORTED_NAMES = {
    "custom metrics": ("MetricFamily", "Metric"),
    "auto_complete_config": ("ModelConfig",),
    "calls between models": ("PreferredMemory", "TRITONSERVER_MEMORY_CPU", "TRITONSERVER_MEMORY_GPU"),
    "loading other models": ("load_model", "unload_model", "is_model_ready"),
    "rescheduling": ("TRITONSERVER_REQUEST_RELEASE_ALL", "TRITONSERVER_REQUEST_RELEASE_RESCHEDULE"),
    "integer type codes": ("triton_to_numpy_type", "numpy_to_triton_type"),
    "serialising tensors in a model": ("serialize_byte_tensor", "deserialize_bytes_tensor"),
}

_model_dir: str | None = None  # set once by a worker, which holds one model


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor_named(name, inference_request.inputs())


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor_named(name, inference_response.output_tensors())


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in model_config.get("input", ()) if entry["name"] == name), None)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in model_config.get("output", ()) if entry["name"] == name), None)


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def get_model_dir() -> str:
    """The version's folder."""
    if _model_dir is None:
        raise TritonModelException("get_model_dir() has an answer only while the model is being served.")
    return _model_dir


def _tensor_named(name: str, tensors: Iterable[Tensor]) -> Tensor | None:
    return next((tensor for tensor in tensors if tensor.name() == name), None)


def __getattr__(name: str) -> NoReturn:
    # An AttributeError, so that a model which asks with hasattr() goes on without the feature.
    for feature, names in _UNSUPPORTED_NAMES.items():
        if name in names:
            raise AttributeError(f"Handrail does not support {feature} ({__name__}.{name}).")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
