"""What can be told of an ONNX or TorchScript model's config without its file. The worker checks the rest."""

import re
from collections.abc import Iterator
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.core.specs import ONNX_BACKEND, TORCH_BACKEND
from handrail.schemas.model_config import CONFIG_FILE, Config, is_decoupled
from handrail.triton.signatures import file_inside

_SWITCH = re.compile("true|false|on|off|1|0", re.IGNORECASE), "true or false"
_COUNT = re.compile("-?[0-9]{1,4}"), "a number of threads"
_TORCH_SWITCHES = (
    *("DISABLE_OPTIMIZED_EXECUTION", "DISABLE_CUDNN", "INFERENCE_MODE", "ENABLE_CACHE_CLEANING"),
    *("ENABLE_JIT_EXECUTOR", "ENABLE_JIT_PROFILING", "ENABLE_TENSOR_FUSER"),
)
_ONNX_SWITCHES = ("enable_mem_arena", "enable_mem_pattern", "session.use_device_allocator_for_initializers")
_PARAMETERS = {
    ONNX_BACKEND: {
        **dict.fromkeys(_ONNX_SWITCHES, _SWITCH),
        **dict.fromkeys(("intra_op_thread_count", "inter_op_thread_count"), _COUNT),
        "execution_mode": (re.compile("0|1"), "0 or 1"),
    },
    TORCH_BACKEND: {
        **dict.fromkeys(_TORCH_SWITCHES, _SWITCH),
        **dict.fromkeys(("INTRA_OP_THREAD_COUNT", "INTER_OP_THREAD_COUNT"), _COUNT),
    },
}
_ACCELERATORS = {"cpu": ("openvino",), "gpu": ("cuda", "tensorrt")}


def unsupported_for_export(config: Config) -> Iterator[str]:
    """`config` has been placed: as on Triton, the options for GPUs mean nothing to a model on the CPU."""
    if is_decoupled(config):
        yield "model_transaction_policy.decoupled"
    if config.get("sequence_batching", {}).get("iterative_sequence"):
        yield "sequence_batching.iterative_sequence"
    for entry in config["input"] + config["output"]:
        yield from (name for name in ("is_shape_tensor", "is_non_linear_format_io") if entry[name])
    if _uses_gpu(config) and config["cc_model_filenames"]:
        yield "cc_model_filenames"
    for device, accelerator in _accelerators(config):
        if accelerator["name"] not in _ACCELERATORS[device]:
            yield f'{device}_execution_accelerator "{accelerator["name"]}"'
        elif (precision := accelerator["parameters"].get("precision_mode", "FP32")) != "FP32":
            yield f'precision_mode "{precision}"'


def unused_accelerators(config: Config) -> list[str]:
    """These would compute the same thing by other means."""
    return [one["name"] for _, one in _accelerators(config) if one["name"] != "cuda"]


def lacks_tensors(config: Config) -> bool:
    return not (config["input"] and config["output"])


def check_export(config: Config) -> None:
    if config["backend"] == TORCH_BACKEND and lacks_tensors(config):
        raise HandrailError(
            f"a TorchScript model does not know its tensors' types, so its {CONFIG_FILE} must declare "
            "its inputs and outputs"
        )
    for name, (pattern, expected) in _PARAMETERS[config["backend"]].items():
        if (given := config["parameters"].get(name)) and not pattern.fullmatch(given["string_value"]):
            raise HandrailError(f"the parameter '{name}' must be {expected}")
    for role in ("input", "output"):
        for entry in config[f"batch_{role}"]:
            _check_batch_tensor(config, entry, role)
    for state in config.get("sequence_batching", {}).get("state", ()):
        _check_state(config, state)


def _uses_gpu(config: Config) -> bool:
    return any(group["kind"] == "KIND_GPU" for group in config["instance_group"])


def _accelerators(config: Config) -> list[tuple[str, Config]]:
    block = config["optimization"].get("execution_accelerators", {})
    devices = ("cpu", "gpu") if _uses_gpu(config) else ("cpu",)
    return [(device, one) for device in devices for one in block.get(f"{device}_execution_accelerator", ())]


def _check_batch_tensor(config: Config, entry: Config, role: str) -> None:
    required = [one["name"] for one in config["input"] if not one["optional"]]
    if len(sources := entry["source_input"]) != 1 or sources[0] not in required:
        raise HandrailError(f"a batch_{role} needs one source_input, which is an input and is not optional")
    if role == "input" and entry["data_type"] not in ("TYPE_INT32", "TYPE_FP32"):
        raise HandrailError("the data_type of a batch_input must be TYPE_INT32 or TYPE_FP32")
    declared = {one["name"] for one in config[role]}
    for name in entry["target_name"]:
        if (name in declared) != (role == "output"):
            rule = "be an output" if role == "output" else "not be an input too"
            raise HandrailError(f"the target_name '{name}' of a batch_{role} must {rule}")


def _check_state(config: Config, state: Config) -> None:
    name, dims = state["input_name"], state["dims"]
    if not (name and state["output_name"] and dims) or state["data_type"] == "TYPE_INVALID":
        raise HandrailError("a state needs input_name, output_name, data_type and dims")
    if any(entry["name"] == name for entry in config["input"]):
        raise HandrailError(f"the state '{name}' must not be an input too")
    if any(size < 1 and size != -1 for size in dims):
        raise HandrailError(f"each size of the state '{name}' must be positive, or -1 for any")
    if len(state["initial_state"]) > 1:
        raise HandrailError(f"the state '{name}' has more than one initial_state")
    for initial in state["initial_state"]:
        sizes = initial["dims"]
        fits = len(sizes) == len(dims) and all(
            size >= 0 and due in (size, -1) for size, due in zip(sizes, dims, strict=True)
        )
        if not fits or initial["data_type"] != state["data_type"]:
            raise HandrailError(
                f"the initial_state of '{name}' needs its data_type, and fixed dims that fit {dims}"
            )
        file_inside(Path(), "data_file", initial.get("data_file", ""))
