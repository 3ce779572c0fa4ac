"""The config options that Handrail lacks. A model that sets one would not behave as written."""

from collections.abc import Iterator
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.schemas.model_config import Config, is_ensemble
from handrail.triton.scheduling import unsupported_scheduling

_REFUSED_FIELDS = ("batch_input", "batch_output", "metric_tags", "model_metrics", "runtime")
_REFUSED_GROUP_FIELDS = ("passive", "rate_limiter")
_BACKEND_BY_FILE = {
    "model.onnx": "onnxruntime",
    "model.plan": "tensorrt",
    "model.pt": "pytorch",
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.xml": "openvino",
    "model.dali": "dali",
}


def check_supported(config: Config) -> None:
    if options := list(dict.fromkeys(_unsupported_options(config))):
        raise _refusal(", ".join(options))


def check_model_files(version_folder: Path, file_name: str) -> None:
    """Where a config names no backend, Triton goes by the files."""
    if not (version_folder / file_name).is_file():
        for name, backend in _BACKEND_BY_FILE.items():
            if (version_folder / name).exists():
                found = f"{version_folder.name} holds {name} and no {file_name}"
                raise _refusal(f'backend "{backend}" (version {found})')
        raise HandrailError(f"{version_folder.name}/{file_name} is missing")
    if backend := _BACKEND_BY_FILE.get(f"model{Path(file_name).suffix}", ""):
        raise _refusal(f'backend "{backend}" (default_model_filename is {file_name})')


def _refusal(options: str) -> HandrailError:
    return HandrailError(f"Handrail does not support {options}", ErrorCode.UNSUPPORTED)


def _unsupported_options(config: Config) -> Iterator[str]:
    if config["backend"] != "python" and not is_ensemble(config):
        field = "backend" if config["backend"] else "platform"
        yield f'{field} "{config[field]}"'
    yield from unsupported_scheduling(config)
    yield from (name for name in _REFUSED_FIELDS if config.get(name))
    for block, switch in (("model_repository_agents", "agents"), ("response_cache", "enable")):
        if config.get(block, {}).get(switch):
            yield f"{block}.{switch}"
    for group in config["instance_group"]:
        yield from (f"instance_group.{name}" for name in _REFUSED_GROUP_FIELDS if group.get(name))
