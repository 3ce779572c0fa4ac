"""An ONNX model, on ONNX Runtime."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import TritonSpec
from handrail.system.cores import physical_cores
from handrail.worker.runtimes.exported.arrays import Arrays
from handrail.worker.runtimes.exported.configs import (
    choose_device,
    count,
    fed_inputs,
    parameters,
    read_outputs,
    switch,
)
from handrail.worker.runtimes.exported.onnx_signature import GraphSignature

_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}  # Triton's numbers
_CUDA = "CUDAExecutionProvider"
_CUDA_PARAMETERS = ("gpu_mem_limit", "do_copy_in_default_stream")
_CUDA_CHOICES = {
    "cudnn_conv_algo_search": {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"},
    "arena_extend_strategy": {"0": "kNextPowerOfTwo", "1": "kSameAsRequested"},
}
_DEVICE_ALLOCATOR = "session.use_device_allocator_for_initializers"
_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_THREADING = {
    # Threads spin from one operator to the next, but briefly, and never between runs.
    "session.force_spinning_stop": "1",
    "session.intra_op.spin_duration_us": "1000",
    # Smaller shares of an operator, so that the others take over from a thread that the front has displaced.
    "session.dynamic_block_base": "4",
}
_FATAL = 4  # a run's errors are raised, and would be logged a second time


class OnnxModel:
    may_hold_state = False

    def __init__(self, spec: TritonSpec) -> None:
        config = json.loads(spec.config_json)
        has_cuda = _CUDA in onnxruntime.get_available_providers()
        self.device = choose_device(spec, has_cuda, "install onnxruntime-gpu in place of onnxruntime")
        providers = [(_CUDA, _cuda_options(config, spec.device_id))] if self.device == "GPU" else []
        self._session = _open_session(spec, config, providers)
        if _CUDA not in self._session.get_providers():  # it falls back by itself if a library is missing
            self.device = "CPU"
        signature = GraphSignature(self._session)
        signature.check(config)
        scalars = signature.scalar_inputs(config)
        self.may_join = not scalars  # a batch of them would be broadcast along some other axis
        self._scalars = {name for name in scalars if fed_inputs(config)[name][1] == [1]}
        self._ranked = {name for name, (_, shape) in read_outputs(config).items() if shape == [1]}
        self._run_options = onnxruntime.RunOptions()
        self._run_options.log_severity_level = _FATAL
        if devices := parameters(config).get(_SHRINKAGE):
            self._run_options.add_run_config_entry(_SHRINKAGE, devices)

    def run(self, inputs: Arrays, output_names: Collection[str]) -> Arrays:
        names = list(output_names)
        feed = inputs | {name: inputs[name].reshape(()) for name in self._scalars if name in inputs}
        try:
            outputs = self._session.run(names, feed, self._run_options)
        except Exception as error:  # its exceptions have no base of their own
            code = (
                ErrorCode.INVALID if isinstance(error, InvalidArgument | ValueError) else ErrorCode.USER_CODE
            )
            raise HandrailError(f"ONNX Runtime failed: {_cause(error)}", code) from error
        return {
            name: output.reshape(1) if name in self._ranked and not output.shape else output
            for name, output in zip(names, outputs, strict=True)
        }


def complete_config(spec: TritonSpec) -> str:
    """A config that is already complete is checked instead, which is all that `handrail check` needs."""
    config = json.loads(spec.config_json)
    signature = GraphSignature(_open_session(spec, config, []))
    if (completed := signature.complete(config, spec.default_max_batch_size)) is config:
        signature.check(config)
    return json.dumps(completed)


def _open_session(spec: TritonSpec, config: dict[str, Any], providers: list[Any]) -> Any:
    options = _session_options(config)
    if spec.only_completes_config:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        for library in config.get("model_operations", {}).get("op_library_filename", ()):
            options.register_custom_ops_library(library)
        session = onnxruntime.InferenceSession(spec.file, options, [*providers, "CPUExecutionProvider"])
    except Exception as error:
        raise HandrailError(f"ONNX Runtime cannot load {Path(spec.file).name}: {_cause(error)}") from error
    session.disable_fallback()  # or one failed run would move it to the CPU for good
    return session


def _session_options(config: dict[str, Any]) -> Any:
    options = onnxruntime.SessionOptions()
    level = _LEVELS.get(config["optimization"].get("graph", {}).get("level"), "ORT_ENABLE_ALL")
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    if count(config, "execution_mode"):
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    # The front puts an instance's share of the cores there. Left to choose, ONNX Runtime would pin its
    # threads, and so those of every model to the same cores.
    share = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(share) if share.isdecimal() else physical_cores()
    options.intra_op_num_threads = count(config, "intra_op_thread_count") or threads
    options.inter_op_num_threads = count(config, "inter_op_thread_count") or threads
    options.enable_cpu_mem_arena = switch(config, "enable_mem_arena", default=True)
    options.enable_mem_pattern = switch(config, "enable_mem_pattern", default=True)
    entries = _THREADING | {_DEVICE_ALLOCATOR: str(int(switch(config, _DEVICE_ALLOCATOR)))}
    for name, value in entries.items():
        options.add_session_config_entry(name, value)
    return options


def _cuda_options(config: dict[str, Any], device_id: int) -> dict[str, str]:
    given = parameters(config)
    options = {name: given[name] for name in (*_CUDA_PARAMETERS, *_CUDA_CHOICES) if name in given}
    for one in config["optimization"].get("execution_accelerators", {}).get("gpu_execution_accelerator", ()):
        options |= one["parameters"] if one["name"] == "cuda" else {}
    named = {name: _CUDA_CHOICES.get(name, {}).get(value, value) for name, value in options.items()}
    return named | {"device_id": str(device_id)}


def _cause(error: Exception) -> str:
    """Without the "[ONNXRuntimeError] : 2 : INVALID_ARGUMENT : " that opens it."""
    return " ".join(str(error).split(" : ", 3)[-1].split())
