"""Works out what a TARGET is, from its files alone."""

import os
import re
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.specs import EngineOptions, EngineSpec, HandlerSpec, Weights
from handrail.hosting.hub import download_repository
from handrail.hosting.plan import ModelPlan
from handrail.hosting.triton.repository import plan_triton_models

_HANDLER_CLASSES = {"handler.py": "EndpointHandler", "pipeline.py": "PreTrainedPipeline"}
_NAMED_TARGET = re.compile(r"([^/=]+)=(.+)", re.DOTALL)


def plan_target(target: str, weights: Weights, aliases: dict[str, str]) -> list[ModelPlan]:
    """The models of `TARGET` or `NAME=TARGET`. A Hub repository is downloaded first."""
    given_name, location = _split_name(target)
    path = _locate(location, aliases)
    if triton_plans := plan_triton_models(path, given_name):
        return triton_plans
    name = given_name or _default_name(location, path)
    if handler := _find_handler(path):
        return [ModelPlan(ModelInfo(name, ModelKind.HANDLER), handler)]
    if (path / "config.json").is_file():
        return [ModelPlan(ModelInfo(name, ModelKind.ENGINE), EngineSpec(str(path), EngineOptions(weights)))]
    raise HandrailError(
        f"'{location}' is nothing that Handrail can serve: it needs a handler.py, "
        "a Triton model.py with its config.pbtxt, or a checkpoint's config.json."
    )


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
