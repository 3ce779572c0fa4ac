"""The module that a Triton `model.py` imports. It needs no server, so a model's own tests can use it too.

Names, arguments and their order are Triton's. So are the words of its errors, as models match on them.
"""

# Triton's module leaks json, struct and np, and some models reach them through it.
import json
import struct
import sys

import numpy as np

from handrail.core.upstream import MetricKind
from triton_python_backend_utils import _host
from triton_python_backend_utils._calls import ResponseIterator
from triton_python_backend_utils._config import (
    ModelConfig,
    get_input_config_by_name,
    get_output_config_by_name,
    using_decoupled_model_transaction_policy,
)
from triton_python_backend_utils._datatypes import (
    TRITON_STRING_TO_NUMPY,
    deserialize_bytes_tensor,
    numpy_to_triton_type,
    serialize_byte_tensor,
    triton_string_to_numpy,
    triton_to_numpy_type,
)
from triton_python_backend_utils._errors import TritonError, TritonModelException
from triton_python_backend_utils._loading import is_model_ready, load_model, unload_model
from triton_python_backend_utils._logger import Logger
from triton_python_backend_utils._metrics import Metric, MetricFamily
from triton_python_backend_utils._requests import (
    TRITONSERVER_MEMORY_CPU,
    TRITONSERVER_MEMORY_GPU,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
    TRITONSERVER_REQUEST_RELEASE_ALL,
    TRITONSERVER_REQUEST_RELEASE_RESCHEDULE,
    InferenceRequest,
    InferenceTrace,
    PreferredMemory,
)
from triton_python_backend_utils._responses import InferenceResponse
from triton_python_backend_utils._senders import TRITONSERVER_RESPONSE_COMPLETE_FINAL, InferenceResponseSender
from triton_python_backend_utils._tensors import Tensor

__all__ = [
    "COUNTER",
    "GAUGE",
    "HISTOGRAM",
    "TRITONSERVER_MEMORY_CPU",
    "TRITONSERVER_MEMORY_GPU",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_END",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_START",
    "TRITONSERVER_REQUEST_RELEASE_ALL",
    "TRITONSERVER_REQUEST_RELEASE_RESCHEDULE",
    "TRITONSERVER_RESPONSE_COMPLETE_FINAL",
    "TRITON_STRING_TO_NUMPY",
    "InferenceRequest",
    "InferenceResponse",
    "InferenceResponseSender",
    "InferenceTrace",
    "Logger",
    "Metric",
    "MetricFamily",
    "MetricKind",
    "ModelConfig",
    "PreferredMemory",
    "ResponseIterator",
    "Tensor",
    "TritonError",
    "TritonModelException",
    "deserialize_bytes_tensor",
    "get_input_config_by_name",
    "get_input_tensor_by_name",
    "get_model_dir",
    "get_output_config_by_name",
    "get_output_tensor_by_name",
    "is_model_ready",
    "json",
    "load_model",
    "np",
    "numpy_to_triton_type",
    "serialize_byte_tensor",
    "struct",
    "triton_string_to_numpy",
    "triton_to_numpy_type",
    "unload_model",
    "using_decoupled_model_transaction_policy",
]

COUNTER, GAUGE, HISTOGRAM = MetricKind.COUNTER, MetricKind.GAUGE, MetricKind.HISTOGRAM

# Triton's name for the half of this module that is native code. Models import their classes from it too.
sys.modules["c_python_backend_utils"] = sys.modules[__name__]


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor_named(name, inference_request.inputs())


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor_named(name, inference_response.output_tensors())


def get_model_dir() -> str:
    """The version's folder."""
    if _host.current is None:
        raise TritonModelException("get_model_dir() has an answer only while the model is being served.")
    return _host.current.model_dir


def _tensor_named(name: str, tensors: list[Tensor]) -> Tensor | None:
    for tensor in tensors:
        if tensor.name() == name:
            return tensor
    return None
