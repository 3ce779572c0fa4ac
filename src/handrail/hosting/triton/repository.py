"""Finds the Triton models under a path, and plans one worker for each served version."""

import json
import os
import re
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.specs import TritonSpec
from handrail.hosting.plan import ModelPlan
from handrail.hosting.triton.config import CONFIG_FILE, Config, read_config
from handrail.hosting.triton.signatures import signature_of
from handrail.hosting.triton.support import check_supported

_VERSION = re.compile(r"0|[1-9][0-9]*")
# A handler or a checkpoint may keep a Triton export in a subfolder; that does not make it a repository.
_OTHER_TARGET_FILES = ("handler.py", "pipeline.py", "config.json")


def plan_triton_models(path: Path, given_name: str | None) -> list[ModelPlan]:
    """The models of a repository, of one model's folder or of a bare file. Empty if it is none of these.

    One model that cannot be served fails them all, and the error gives the reason for every such model.
    """
    sources = _find_models(path)
    if given_name and len(sources) > 1:
        raise HandrailError(f"'{path}' holds {len(sources)} models, so it cannot be given one name.")
    plans, problems = [], []
    for source in sources:
        try:
            plans += _plan_file(source, given_name) if source.is_file() else _plan_folder(source, given_name)
        except HandrailError as error:
            problems.append(f"The Triton model '{source}' cannot be served: {error.message}.")
    if problems and plans:
        problems.append("To serve the other models, give their folders as targets.")
    if problems:
        raise HandrailError("\n".join(problems))
    return plans


def _find_models(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == ".py" and b"TritonPythonModel" in path.read_bytes() else []
    if (path / CONFIG_FILE).is_file():
        return [path]
    if any((path / name).is_file() for name in _OTHER_TARGET_FILES):
        return []
    models = [folder for folder in _subfolders(path) if _is_model(folder)]
    return models or ([path] if _is_model(path) else [])


def _subfolders(folder: Path) -> list[Path]:
    # A mounted volume has a lost+found that only root may read.
    if not (folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)):
        return []
    children = (child for child in folder.iterdir() if not child.name.startswith("."))
    return sorted(child for child in children if child.is_dir() and os.access(child, os.X_OK))


def _is_model(folder: Path) -> bool:
    has_code = (any((folder / str(version)).glob("model.*")) for version in _versions(folder))
    return (folder / CONFIG_FILE).is_file() or any(has_code)


def _versions(folder: Path) -> list[int]:
    return sorted(int(child.name) for child in _subfolders(folder) if _VERSION.fullmatch(child.name))


def _plan_folder(folder: Path, given_name: str | None) -> list[ModelPlan]:
    config = _load_config(folder, given_name, folder.name)
    file_name = config["default_model_filename"]
    if not (present := _versions(folder)):
        if not (folder / file_name).is_file():
            raise HandrailError(f"it has no version folder; put the code in 1/{file_name}")
        return [_plan(config, folder, folder / file_name, version=1)]
    if not given_name and config["name"] != folder.name:
        raise HandrailError(
            f"{CONFIG_FILE} names it '{config['name']}', unlike its folder; "
            "make them agree, or give the folder as NAME=FOLDER"
        )
    versions = _choose_versions(config["version_policy"], present)
    return [_plan(config, folder, folder / str(version) / file_name, version) for version in versions]


def _plan_file(file: Path, given_name: str | None) -> list[ModelPlan]:
    folder = file.parent
    if _VERSION.fullmatch(folder.name) and not (folder / CONFIG_FILE).is_file():
        config = _load_config(folder.parent, given_name, folder.parent.name)
        return [_plan(config, folder.parent, file, int(folder.name))]
    return [_plan(_load_config(folder, given_name, file.stem), folder, file, version=1)]


def _load_config(folder: Path, given_name: str | None, default_name: str) -> Config:
    if not (folder / CONFIG_FILE).is_file():
        raise HandrailError(f"it needs a {CONFIG_FILE} that declares its inputs and outputs")
    config = read_config(folder / CONFIG_FILE, given_name or default_name)
    config["name"] = given_name or config["name"]
    check_supported(config)
    return config


def _choose_versions(policy: Config, present: list[int]) -> list[int]:
    chosen = present
    if "latest" in policy:
        chosen = present[::-1][: policy["latest"]["num_versions"]]
    elif "specific" in policy:
        chosen = policy["specific"]["versions"]
    if missing := set(chosen) - set(present):
        raise HandrailError(f"version_policy asks for version {min(missing)}, which has no folder")
    if not chosen:
        raise HandrailError("version_policy selects no version")
    return sorted(set(chosen))


def _plan(config: Config, folder: Path, file: Path, version: int) -> ModelPlan:
    if not file.is_file():
        raise HandrailError(f"{os.path.relpath(file, folder)} is missing")
    name, config_json = config["name"], json.dumps(config)
    (group,) = config["instance_group"]
    instance_name, instance_kind = f"{group['name']}_0", group["kind"].removeprefix("KIND_")
    return ModelPlan(
        ModelInfo(name, ModelKind.TRITON, version, signature_of(config), config_json),
        TritonSpec(str(file), str(folder), name, version, config_json, instance_name, instance_kind),
    )
