"""Works out what a TARGET is, from its files alone."""

import json
import os
import re
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.specs import EngineOptions, EngineSpec, HandlerSpec
from handrail.hosting.hub import download_repository
from handrail.hosting.plan import ModelPlan
from handrail.hosting.triton.repository import plan_triton_models

_HANDLER_CLASSES = {"handler.py": "EndpointHandler", "pipeline.py": "PreTrainedPipeline"}
_ADAPTER_CONFIG = "adapter_config.json"
_NAMED_TARGET = re.compile(r"([^/=]+)=(.+)", re.DOTALL)


def plan_target(target: str, options: EngineOptions, aliases: dict[str, str]) -> list[ModelPlan]:
    """The models of `TARGET` or `NAME=TARGET`. A Hub repository is downloaded first."""
    given_name, location = _split_name(target)
    path = _locate(location, aliases)
    if triton_plans := plan_triton_models(path, given_name):
        return triton_plans
    name = given_name or _default_name(location, path)
    if handler := _find_handler(path):
        return [ModelPlan(ModelInfo(name, ModelKind.HANDLER), handler)]
    # Training scripts often leave the base model's config beside an adapter.
    if (path / _ADAPTER_CONFIG).is_file() and not any(path.glob("model*.safetensors")):
        spec = EngineSpec(str(_locate_base(path, aliases)), options, default_adapter=str(path))
        return [ModelPlan(ModelInfo(name, ModelKind.ENGINE), spec)]
    if (path / "config.json").is_file():
        adapter = str(path) if (path / _ADAPTER_CONFIG).is_file() else None
        return [
            ModelPlan(
                ModelInfo(name, ModelKind.ENGINE), EngineSpec(str(path), options, default_adapter=adapter)
            )
        ]
    raise HandrailError(
        f"'{location}' is nothing that Handrail can serve: it needs a handler.py, "
        "a Triton model.py with its config.pbtxt, a checkpoint's config.json or an adapter_config.json."
    )


def locate_adapter(source: str, aliases: dict[str, str]) -> Path:
    """The folder of a PEFT adapter. A Hub repository is downloaded first."""
    path = _locate(source, aliases)
    if not (path / _ADAPTER_CONFIG).is_file():
        raise HandrailError(f"'{source}' is not a PEFT adapter: it has no {_ADAPTER_CONFIG}.")
    return path


def base_of(adapter: Path) -> str:
    """The folder or Hub id of the model that an adapter was trained on; empty if it does not say."""
    try:
        return str(json.loads((adapter / _ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path") or "")
    except (OSError, ValueError, AttributeError) as error:
        raise HandrailError(f"The {_ADAPTER_CONFIG} in {adapter} cannot be read: {error}.") from error


def find_path(text: str) -> Path | None:
    """The absolute path, if `text` names one that exists."""
    # pathlib raises on an overlong name or an unknown ~user, and its resolve() would follow links, which in
    # the Hub's cache lead to files without names.
    path = os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111
    return Path(path) if text and os.path.exists(path) else None  # noqa: PTH110


def _split_name(target: str) -> tuple[str | None, str]:
    named = _NAMED_TARGET.fullmatch(target)
    if named and not find_path(target):
        return named[1], named[2]
    return None, target


def _locate(location: str, aliases: dict[str, str]) -> Path:
    if path := find_path(aliases.get(location, location)):
        return path
    if not location or location.startswith(("/", ".", "~")) or location.endswith((".py", "/")):
        raise HandrailError(f"'{location}' does not exist.", ErrorCode.NOT_FOUND)
    return download_repository(location)


def _locate_base(adapter: Path, aliases: dict[str, str]) -> Path:
    remedy = f"serve its base model with --lora NAME={adapter}"
    if not (base := base_of(adapter)):
        raise HandrailError(f"The adapter does not name its base model; {remedy}.")
    try:
        return _locate(base, aliases)
    except HandrailError as error:
        cause = f"The adapter's base model is missing: {error.message}"
        raise HandrailError(f"{cause} Give it an --alias, or {remedy}.", error.code) from error


def _default_name(location: str, path: Path) -> str:
    if path.is_file():
        return path.stem
    last_part = Path(location).name
    return path.name if last_part in ("", "..", "~") else last_part


def _find_handler(path: Path) -> HandlerSpec | None:
    if path.is_file() and path.suffix.lower() == ".py":
        source = path.read_bytes()
        class_name = next((name for name in _HANDLER_CLASSES.values() if name.encode() in source), None)
        if not class_name:
            raise HandrailError(f"'{path}' defines neither EndpointHandler nor TritonPythonModel.")
        return HandlerSpec(str(path), class_name)
    for file_name, class_name in _HANDLER_CLASSES.items():
        if (path / file_name).is_file():
            return HandlerSpec(str(path / file_name), class_name)
    return None
