"""Imports a `model.py` as Triton does, and either initializes the model or has it complete its config."""

import importlib.util
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import triton_python_backend_utils as pb_utils
from handrail.core.errors import HandrailError, internal_error
from handrail.core.runtime import Call, Front, Runtime
from handrail.core.specs import TritonSpec
from handrail.worker.runtimes.triton.forks import serve_forked_children
from handrail.worker.runtimes.triton.log import enabled_levels, open_log, release_root_logger
from handrail.worker.runtimes.triton.runtime import TritonRuntime
from triton_python_backend_utils import _host
from triton_python_backend_utils._host import BackendHost, Stage


@dataclass(frozen=True, slots=True)
class CompletedConfig:
    """The runtime of a worker that was started only to report the config."""

    details: dict[str, str]

    def execute(self, calls: Sequence[Call]) -> None:
        for call in calls:
            call.fail(internal_error())

    def close(self) -> None:
        """Nothing was initialized."""


def load_triton_model(spec: TritonSpec, front: Front) -> Runtime:
    release_root_logger()
    host = _install_host(spec, front)
    model_class = _import_class(spec)
    if spec.only_completes_config:
        return CompletedConfig({"config": _complete_config(model_class, spec.config_json)})
    model = model_class()
    if not hasattr(model, "execute"):
        raise HandrailError(f"TritonPythonModel in {spec.file} has no method execute.")
    if hasattr(model, "initialize"):
        model.initialize(_initialize_arguments(spec))
    runtime = TritonRuntime(model, spec, host)
    if callable(getattr(model, "is_ready", None)):
        runtime.details["is_ready"] = "own"
        front.answer_probes(runtime.is_ready)
    host.stage = Stage.SERVING
    return runtime


def _install_host(spec: TritonSpec, front: Front) -> BackendHost:
    stage = Stage.COMPLETING_CONFIG if spec.only_completes_config else Stage.LOADING
    host = BackendHost(
        front, str(Path(spec.file).parent), enabled_levels(spec.log), open_log(spec.log).write, stage
    )
    _host.current = host
    serve_forked_children(host)
    return host


def _complete_config(model_class: Any, config_json: str) -> str:
    if not hasattr(model_class, "auto_complete_config"):
        return config_json
    config = model_class.auto_complete_config(pb_utils.ModelConfig(config_json))
    if not isinstance(config, pb_utils.ModelConfig):
        raise HandrailError(f"auto_complete_config() must return a ModelConfig, not {type(config).__name__}.")
    return json.dumps(config.as_dict())


def _import_class(spec: TritonSpec) -> Any:
    file = Path(spec.file)
    sys.path += [str(file.parent), spec.model_folder]
    model_class = getattr(_import_model(file, package_name=str(spec.version)), "TritonPythonModel", None)
    if model_class is None:
        raise HandrailError(f"{file} defines no class TritonPythonModel.")
    return model_class


def _import_model(file: Path, package_name: str) -> ModuleType:
    """The file becomes a module of a package named after its version, so `from . import x` works."""
    if (initializer := file.with_name("__init__.py")).is_file():
        _import_file(package_name, initializer)
    else:
        package = sys.modules[package_name] = importlib.util.module_from_spec(
            ModuleSpec(package_name, None, is_package=True)
        )
        package.__path__.append(str(file.parent))
    name = f"{package_name}.{file.stem}"
    return sys.modules.get(name) or _import_file(name, file)


def _import_file(name: str, file: Path) -> ModuleType:
    loader = SourceFileLoader(name, str(file))
    module_spec = importlib.util.spec_from_loader(name, loader)
    assert module_spec
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    loader.exec_module(module)
    return module


def _initialize_arguments(spec: TritonSpec) -> dict[str, str]:
    return {
        "model_config": spec.config_json,
        "model_instance_kind": spec.instance_kind,
        "model_instance_name": spec.instance_name,
        "model_instance_device_id": str(spec.device_id),
        "model_repository": spec.model_folder,
        "model_version": str(spec.version),
        "model_name": spec.name,
    }
