"""Plans each served version of a Triton model, from its files alone."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.specs import TritonSpec
from handrail.schemas.model_config import (
    CONFIG_FILE,
    Config,
    is_blank,
    is_decoupled,
    is_ensemble,
    parse_config,
    read_config,
)
from handrail.targets.plan import ModelPlan
from handrail.targets.triton_models import ModelSource, versions_in
from handrail.triton.devices import Place
from handrail.triton.execution_env import check_sent_environment
from handrail.triton.hooks import may_define_hook
from handrail.triton.signatures import file_inside, signature_of, with_labels
from handrail.triton.support import check_model_files, check_supported

SERVE_THE_REST = "To serve the other models, add --exit-on-error=false."


def plan_model(source: ModelSource, place: Place, config_json: str | None = None) -> list[ModelPlan]:
    """`config_json` stands in for the config file. An ensemble's plan names no file."""
    try:
        config = _choose_config(source, config_json)
        check_supported(config)
        files = _find_code(source, config)
        if config_json is None and is_blank(source.folder / CONFIG_FILE) and not _may_complete(files):
            raise HandrailError(f"{CONFIG_FILE} is empty; it must declare the model's inputs and outputs")
        config = place(config)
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
        config = parse_config(config_json, source.name, renames=source.is_renamed)
        check_sent_environment(config, lambda: _own_config(source))
    if config["name"] != source.name:
        raise HandrailError(
            f"its config names it '{config['name']}', unlike its folder; "
            "make them agree, or give the folder as NAME=FOLDER"
        )
    return config


def _own_config(source: ModelSource) -> Config:
    file = source.folder / CONFIG_FILE
    if os.path.lexists(file):
        return read_config(file, source.name, renames=source.is_renamed)
    if source.file and source.file.parent == source.folder and not may_define_hook(source.file):
        raise HandrailError(f"it needs a {CONFIG_FILE} that declares its inputs and outputs")
    return parse_config("{}", source.name)


def _may_complete(files: dict[int, Path | None]) -> bool:
    return any(file and may_define_hook(file) for file in files.values())


def _find_code(source: ModelSource, config: Config) -> dict[int, Path | None]:
    folder, file_name = source.folder, config["default_model_filename"]
    if file := source.file:
        return {1 if file.parent == folder else int(file.parent.name): file}
    present = versions_in(folder)
    if is_ensemble(config):
        # Git keeps no empty folder, so an ensemble's version folder is often lost.
        return dict.fromkeys(_choose_versions(config["version_policy"], present or [1]))
    if not file_inside(folder, "default_model_filename", file_name).is_file() and not present:
        raise HandrailError(f"it has no version folder; put the code in 1/{file_name}")
    if not present:
        return {1: folder / file_name}
    versions = _choose_versions(config["version_policy"], present)
    for version in versions:
        check_model_files(folder / str(version), file_name)
    return {version: folder / str(version) / file_name for version in versions}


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
    spec = TritonSpec(str(file or ""), str(folder), name, version, config_json="")
    return with_config(ModelPlan(ModelInfo(name, ModelKind.TRITON, version), spec), config)
