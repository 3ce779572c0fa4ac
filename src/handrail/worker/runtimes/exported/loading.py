"""Loads an exported model on its backend, which is imported only now."""

import os

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.runtime import Runtime
from handrail.core.specs import ONNX_BACKEND, TritonSpec
from handrail.system.installation import install_command
from handrail.worker.runtimes.exported.runtime import ExportedRuntime
from handrail.worker.runtimes.triton.loading import CompletedConfig


def load_exported_model(spec: TritonSpec) -> Runtime:
    try:
        if spec.backend != ONNX_BACKEND:
            from handrail.worker.runtimes.exported.torchscript_model import TorchScriptModel

            return ExportedRuntime(TorchScriptModel(spec), spec)
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to its makers, from its import on
        from handrail.worker.runtimes.exported.onnx_model import OnnxModel, complete_config
    except ModuleNotFoundError as error:
        extra = "onnx" if spec.backend == ONNX_BACKEND else "engine"
        raise HandrailError(
            f"The backend \"{spec.backend}\" needs the package '{error.name}'. Name it in a requirements.txt "
            f"in the model's folder, or install the '{extra}' extra: {install_command(extra)}",
            ErrorCode.UNSUPPORTED,
        ) from error
    if spec.only_completes_config:
        return CompletedConfig({"config": complete_config(spec)})
    return ExportedRuntime(OnnxModel(spec), spec)
