"""The config options that Handrail lacks. A model that sets one would not behave as written."""

from collections.abc import Iterator

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import PYTHON_BACKEND
from handrail.schemas.model_config import Config, is_ensemble, is_exported
from handrail.triton.exported import check_export, unsupported_for_export
from handrail.triton.scheduling import unsupported_scheduling

_REFUSED_FIELDS = ("metric_tags", "model_metrics")
_REFUSED_GROUP_FIELDS = ("passive", "rate_limiter")
_SERVE_THE_CHECKPOINT = (
    "serve its Hugging Face checkpoint as NAME=CHECKPOINT, which ensembles and BLS can call"
)
_REMEDIES = {
    "tensorrt": "put the ONNX file that the engine was built from in its place, "
    'as model.onnx with backend "onnxruntime"',
    "tensorflow": "convert it to ONNX with tf2onnx, or call TensorFlow from a model.py",
    "openvino": "serve the ONNX file that it was converted from, or call OpenVINO from a model.py",
    "fil": "convert it to ONNX with onnxmltools, or call its library from a model.py",
    "dali": "do its preprocessing in a model.py",
    "tensorrtllm": _SERVE_THE_CHECKPOINT,
    "vllm": _SERVE_THE_CHECKPOINT,
}


def check_backend(config: Config) -> None:
    backend = config["backend"]
    if not (backend == PYTHON_BACKEND or is_exported(config) or is_ensemble(config)):
        field = "platform" if config["platform"] else "backend"
        remedy = _REMEDIES.get(
            backend, "export it to ONNX or TorchScript, or call its library from a model.py"
        )
        raise _refusal(f'{field} "{config[field]}"; {remedy}')


def check_supported(config: Config) -> None:
    """`config` has been placed on its devices."""
    check_backend(config)
    if options := list(dict.fromkeys(_unsupported_options(config))):
        raise _refusal(", ".join(options))
    if is_exported(config):
        check_export(config)


def _refusal(options: str) -> HandrailError:
    return HandrailError(f"Handrail does not support {options}", ErrorCode.UNSUPPORTED)


def _unsupported_options(config: Config) -> Iterator[str]:
    yield from unsupported_scheduling(config)
    if is_exported(config):
        yield from unsupported_for_export(config)
    else:  # a Python model is given its requests apart, and keeps its own state
        yield from (name for name in ("batch_input", "batch_output") if config[name])
        if config.get("sequence_batching", {}).get("state"):
            yield "sequence_batching.state"
    if config["runtime"] not in ("", f"libtriton_{config['backend']}.so"):
        yield "runtime"
    yield from (name for name in _REFUSED_FIELDS if config.get(name))
    for block, switch in (("model_repository_agents", "agents"), ("response_cache", "enable")):
        if config.get(block, {}).get(switch):
            yield f"{block}.{switch}"
    for group in config["instance_group"]:
        yield from (f"instance_group.{name}" for name in _REFUSED_GROUP_FIELDS if group.get(name))
