"""Plans each served version of a Triton model, from its files alone."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.specs import ONNX_BACKEND, TORCH_BACKEND, TritonSpec
from handrail.schemas.model_config import (
    BACKENDS_BY_SUFFIX,
    CONFIG_FILE,
    Config,
    is_blank,
    is_decoupled,
    is_ensemble,
    is_exported,
    parse_config,
    read_config,
)
from handrail.targets.plan import ModelPlan
from handrail.targets.triton_models import ModelSource, versions_in
from handrail.triton.devices import Place
from handrail.triton.execution_env import check_sent_environment
from handrail.triton.hooks import may_define_hook
from handrail.triton.signatures import file_inside, signature_of, with_labels
from handrail.triton.support import check_backend, check_supported

SERVE_THE_REST = "To serve the other models, add --exit-on-error=false."

_LFS_POINTER = b"version https://git-lfs"


def plan_model(source: ModelSource, place: Place, config_json: str | None = None) -> list[ModelPlan]:
    """`config_json` stands in for the config file. An ensemble's plan names no file."""
    try:
        config = _choose_config(source, config_json)
        check_backend(config)  # before its wish for a GPU is refused
        check_supported(config := place(config))
        files = _find_files(source, config)
        is_empty = config_json is None and is_blank(source.folder / CONFIG_FILE)
        if is_empty and not (is_exported(config) or _may_complete(files)):
            raise HandrailError(f"{CONFIG_FILE} is empty; it must declare the model's inputs and outputs")
        return [_plan(config, source.folder, file, version) for version, file in files.items()]
    except (HandrailError, OSError) as error:
        code = error.code if isinstance(error, HandrailError) else ErrorCode.INVALID
        raise HandrailError(f"The Triton model '{source.path}' cannot be served: {error}.", code) from error


def with_config(plan: ModelPlan, config: Config) -> ModelPlan:
    """The same version, under a config that has been completed."""
    assert isinstance(plan.spec, TritonSpec)
    config_json = json.dumps(config)
    info = replace(
        plan.info,
        signature=with_labels(signature_of(config), config, Path(plan.spec.model_folder)),
        config_json=config_json,
        platform=config["platform"] or config["backend"],
        is_ensemble=is_ensemble(config),
        is_decoupled=is_decoupled(config),
    )
    return ModelPlan(info, replace(plan.spec, config_json=config_json))


def config_of(info: ModelInfo) -> Config:
    assert info.config_json
    config: Config = json.loads(info.config_json)
    return config


@contextmanager
def failing_the_load(name: str, stage: str = "") -> Iterator[None]:
    try:
        yield
    except (HandrailError, OSError) as error:
        message = f"'{name}' failed to load: {stage}{str(error).removesuffix('.')}."
        raise HandrailError(message, ErrorCode.UNAVAILABLE) from error


def _choose_config(source: ModelSource, config_json: str | None) -> Config:
    if config_json is None:
        config = _own_config(source)
    else:
        config = parse_config(
            config_json, source.name, renames=source.is_renamed, found_file=_found_file(source)
        )
        check_sent_environment(config, lambda: _own_config(source))
        if _libraries(config) and _libraries(config) != _libraries(
            _own_config(source)
        ):  # they are native code
            raise HandrailError(
                "a config that is sent may set op_library_filename only as the model's own does"
            )
    if config["name"] != source.name:
        raise HandrailError(
            f"its config names it '{config['name']}', unlike its folder; "
            "make them agree, or give the folder as NAME=FOLDER"
        )
    return config


def _own_config(source: ModelSource) -> Config:
    file, found_file = source.folder / CONFIG_FILE, _found_file(source)
    if os.path.lexists(file):
        return read_config(file, source.name, renames=source.is_renamed, found_file=found_file)
    config, code = parse_config("{}", source.name, found_file=found_file), source.file
    if code and code.parent == source.folder and not (is_exported(config) or may_define_hook(code)):
        raise HandrailError(f"it needs a {CONFIG_FILE} that declares its inputs and outputs")
    return config


def _found_file(source: ModelSource) -> str:
    if source.file:
        return source.file.name
    folders = [source.folder / str(version) for version in versions_in(source.folder)[::-1]] or [
        source.folder
    ]
    files = (folder / f"model{suffix}" for folder in folders for suffix in BACKENDS_BY_SUFFIX)
    return next((file.name for file in files if file.exists()), "")


def _libraries(config: Config) -> list[str]:
    return list(config.get("model_operations", {}).get("op_library_filename", ()))


def _may_complete(files: dict[int, Path | None]) -> bool:
    return any(file and may_define_hook(file) for file in files.values())


def _find_files(source: ModelSource, config: Config) -> dict[int, Path | None]:
    folder, file_name = source.folder, config["default_model_filename"]
    if file := source.file:
        return {1 if file.parent == folder else int(file.parent.name): file}
    present = versions_in(folder)
    if is_ensemble(config):
        # Git keeps no empty folder, so an ensemble's version folder is often lost.
        return dict.fromkeys(_choose_versions(config["version_policy"], present or [1]))
    if not file_inside(folder, "default_model_filename", file_name).exists() and not present:
        raise HandrailError(f"it has no version folder; put the model in 1/{file_name}")
    if not present:
        return {1: _model_file(folder, file_name, config)}
    versions = _choose_versions(config["version_policy"], present)
    return {version: _model_file(folder, f"{version}/{file_name}", config) for version in versions}


def _model_file(folder: Path, name: str, config: Config) -> Path:
    if config["backend"] == ONNX_BACKEND and (folder / name).is_dir():  # with its external data
        name += "/model.onnx"
    if not (file := folder / name).is_file():
        raise HandrailError(f"{name} is missing{_advice_for(file, config)}")
    if is_exported(config) and file.stat().st_size < 1024 and file.read_bytes().startswith(_LFS_POINTER):
        raise HandrailError(f"{name} is only a Git LFS pointer; fetch the model with git lfs pull")
    return file


def _advice_for(missing: Path, config: Config) -> str:
    if is_exported(config) and (other := min(missing.parent.glob(f"*{missing.suffix}"), default=None)):
        return f'; if {other.name} is the model, set default_model_filename: "{other.name}"'
    if config["backend"] == TORCH_BACKEND:
        return "; this backend takes only TorchScript, and no model.py or .pt2"
    return ""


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


def _plan(config: Config, folder: Path, file: Path | None, version: int) -> ModelPlan:
    name = config["name"]
    spec = TritonSpec(str(file or ""), str(folder), name, version, config_json="", backend=config["backend"])
    return with_config(ModelPlan(ModelInfo(name, ModelKind.TRITON, version), spec), config)
