"""Works out what a TARGET is, from its files alone."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.specs import EngineOptions, EngineSpec, HandlerSpec, PipelineSpec
from handrail.targets.hub.download import download_repository
from handrail.targets.plan import ModelPlan
from handrail.targets.tasks import choose_task, without_languages
from handrail.targets.triton_models import Location
from handrail.targets.weight_files import find_weights

_HANDLER_CLASSES = {"handler.py": "EndpointHandler", "pipeline.py": "PreTrainedPipeline"}
_ADAPTER_CONFIG = "adapter_config.json"
_CHECKPOINT_FILES = ("config.json", "modules.json", "model_index.json")
_NAMED_TARGET = re.compile(r"([^/=]+)=(.+)", re.DOTALL)


def identify_target(
    target: str, options: EngineOptions, aliases: dict[str, str], variables: Mapping[str, str]
) -> ModelPlan | Location:
    """What `TARGET` or `NAME=TARGET` holds. A Hub repository is downloaded first.

    Triton models are only located, as they may come and go while the server runs.
    """
    given_name, location = split_name(target)
    handler_file = variables.get("HF_DEFAULT_PIPELINE_NAME")
    path = _locate(location, aliases, whole=bool(handler_file))
    if (triton_models := Location(path, given_name)).scan():
        return triton_models
    name = given_name or _default_name(location, path)
    if handler := _find_handler(path, handler_file):
        return ModelPlan(ModelInfo(name, ModelKind.HANDLER), handler)
    adapter = str(path) if (path / _ADAPTER_CONFIG).is_file() else None
    if needs_base(path):
        path = _locate_base(path, aliases)
    if not any((path / file).is_file() for file in _CHECKPOINT_FILES):
        if location.lower().endswith("gguf") or any(path.glob("*.gguf")):
            remedy = "serve the checkpoint that it was made from, with --weights nf4 or int8"
            raise HandrailError(f"'{location}' is in GGUF, which Handrail does not read; {remedy}.")
        raise HandrailError(
            f"'{location}' is nothing that Handrail can serve: it needs a handler.py, "
            "a Triton model.py with its config.pbtxt, a checkpoint's config.json or an adapter_config.json."
        )
    if (task := choose_task(path, variables.get("HF_TASK"))) is None:
        return ModelPlan(ModelInfo(name, ModelKind.ENGINE), EngineSpec(str(path), options, {}, adapter))
    if adapter:
        raise HandrailError(
            f"'{location}' is an adapter for {task}; merge it, or serve it with a handler.py."
        )
    spec = PipelineSpec(str(path), task, options)
    return ModelPlan(ModelInfo(name, ModelKind.HANDLER, task=without_languages(task)), spec)


def locate_repository(folder: str) -> Location:
    """`--model-repository`."""
    if scheme := re.match(r"\w+://", folder):
        raise HandrailError(
            f"A repository at {scheme[0]} is not supported; copy it to a folder, or mount it."
        )
    if not ((path := find_path(folder)) and path.is_dir()):
        raise HandrailError(f"--model-repository takes a folder, and '{folder}' is not one.")
    if not os.access(path, os.R_OK | os.X_OK):
        raise HandrailError(f"The repository '{folder}' cannot be read: permission is denied.")
    return Location(path, is_repository=True)


def locate_adapter(source: str, aliases: dict[str, str]) -> Path:
    """The folder of a PEFT adapter. A Hub repository is downloaded first."""
    path = _locate(source, aliases)
    if not (path / _ADAPTER_CONFIG).is_file():
        raise HandrailError(f"'{source}' is not a PEFT adapter: it has no {_ADAPTER_CONFIG}.")
    return path


def locate_draft(source: str, aliases: dict[str, str]) -> Path:
    path = _locate(source, aliases)
    if not (path / "config.json").is_file():
        raise HandrailError(f"--draft takes lookup, none or a checkpoint, and '{source}' has no config.json.")
    return path


def base_of(adapter: Path) -> str:
    """The folder or Hub id of the model that an adapter was trained on; empty if it does not say."""
    return _read_option(adapter, "base_model_name_or_path")


def base_revision(adapter: Path) -> str | None:
    revision = _read_option(adapter, "revision")
    return None if revision in ("", "unsloth") else revision  # Unsloth has written its own name there


def _read_option(adapter: Path, name: str) -> str:
    try:
        return str(json.loads((adapter / _ADAPTER_CONFIG).read_bytes()).get(name) or "")
    except (OSError, ValueError, AttributeError) as error:
        raise HandrailError(f"The {_ADAPTER_CONFIG} in {adapter} cannot be read: {error}.") from error


def find_aliases(given: dict[str, str]) -> dict[str, str]:
    """With each folder as an absolute path."""
    aliases = {}
    for hub_id, folder in given.items():
        if not ((path := find_path(folder)) and path.is_dir()):
            raise HandrailError(f"The alias of '{hub_id}' must be a folder, and '{folder}' is not one.")
        aliases[hub_id] = str(path)
    return aliases


def find_path(text: str) -> Path | None:
    """The absolute path, if `text` names one that exists."""
    # pathlib raises on an overlong name or an unknown ~user, and its resolve() would follow links, which in
    # the Hub's cache lead to files without names.
    path = os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111
    return Path(path) if text and os.path.exists(path) else None  # noqa: PTH110


def split_name(target: str) -> tuple[str | None, str]:
    named = _NAMED_TARGET.fullmatch(target)
    if named and not find_path(target):
        return named[1], named[2]
    return None, target


def find_locally(location: str, aliases: dict[str, str]) -> Path | None:
    """None if it can only be a Hub id."""
    if path := find_path(aliases.get(location, location)):
        return path
    if not location or location.startswith(("/", ".", "~")) or location.endswith((".py", "/")):
        raise HandrailError(f"'{location}' does not exist.{_suggest_path(location)}", ErrorCode.NOT_FOUND)
    return None


def holds_checkpoint(files: list[str]) -> bool:
    """Or an adapter, which needs one."""
    return not {*_CHECKPOINT_FILES, _ADAPTER_CONFIG}.isdisjoint(files)


def needs_base(path: Path) -> bool:
    """Weights beside an adapter often have it merged in, so they count only if it names no other base."""
    return (path / _ADAPTER_CONFIG).is_file() and (not find_weights(path) or bool(base_of(path)))


def _suggest_path(text: str) -> str:
    from difflib import get_close_matches

    folder, name = os.path.split(text.rstrip("/"))
    path = find_path(folder or ".")
    close = get_close_matches(name, [one.name for one in path.glob("*")], n=1, cutoff=0.8) if path else []
    return f" Did you mean '{folder}{'/' if folder.rstrip('/') else ''}{close[0]}'?" if close else ""


def _locate(location: str, aliases: dict[str, str], *, whole: bool = False) -> Path:
    return find_locally(location, aliases) or download_repository(location, whole=whole)


def _locate_base(adapter: Path, aliases: dict[str, str]) -> Path:
    remedy = f"serve its base model with --lora NAME={adapter}"
    if not (base := base_of(adapter)):
        raise HandrailError(f"The adapter does not name its base model; {remedy}.")
    try:
        return find_locally(base, aliases) or download_repository(base, base_revision(adapter))
    except HandrailError as error:
        cause = f"The adapter's base model is missing: {error.message}"
        if find_weights(adapter):
            remedy = f"remove {_ADAPTER_CONFIG} if the weights beside it have the adapter merged in"
        raise HandrailError(f"{cause} Give it an --alias, or {remedy}.", error.code) from error


def _default_name(location: str, path: Path) -> str:
    if path.is_file():
        return path.stem
    last_part = Path(location).name
    return path.name if last_part in ("", "..", "~") else last_part


def _find_handler(path: Path, chosen_file: str | None) -> HandlerSpec | None:
    if chosen_file and chosen_file != "handler.py" and path.is_dir():
        if not (path / chosen_file).is_file():
            raise HandrailError(f"HF_DEFAULT_PIPELINE_NAME is '{chosen_file}', but {path} has no such file.")
        return HandlerSpec(str(path / chosen_file), _HANDLER_CLASSES["handler.py"], str(path))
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
