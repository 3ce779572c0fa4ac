"""Imports a `model.py` as Triton does, and takes it through initialize, execute and finalize."""

import importlib.util
import inspect
import logging
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import triton_python_backend_utils as pb_utils
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.runtime import Call, Front
from handrail.core.specs import TritonSpec
from handrail.runtimes.compat.hints import suggest_compat
from handrail.runtimes.triton.coroutines import SideLoop
from handrail.runtimes.triton.requests import ServedRequest

logger = logging.getLogger("handrail")

_UNSUPPORTED_HOOKS = ("auto_complete_config", "is_ready")


class TritonRuntime:
    def __init__(self, model: Any, spec: TritonSpec) -> None:
        self.details = {"version": str(spec.version), "instance": spec.instance_kind}
        self._model = model
        self._spec = spec
        self._side_loop = SideLoop()

    def execute(self, calls: Sequence[Call]) -> None:
        requests = []
        for call in calls:
            try:
                requests.append(ServedRequest(call, self._spec.name))
            except HandrailError as error:
                call.fail(error)
        try:
            if requests:
                self._answer(requests)
        except (Exception, SystemExit) as error:
            logger.exception("The model '%s' failed.", self._spec.name)
            suggest_compat(str(error))
            failure = HandrailError(self._describe(error), ErrorCode.USER_CODE)
            for call in calls:
                call.fail(failure)

    def close(self) -> None:
        try:
            if hasattr(self._model, "finalize"):
                self._model.finalize()
        except Exception:
            logger.exception("The model '%s' failed in finalize().", self._spec.name)

    def _answer(self, requests: list[ServedRequest]) -> None:
        # A copy, as the model may sort or empty the list that it is given.
        returned = self._model.execute(list(requests))
        if inspect.isawaitable(returned):
            returned = self._side_loop.wait_for(returned)
        # None stands for an answer through the request's sender, which a thread may use at any later time.
        if returned is None:
            return
        for request, response in zip(requests, _checked_responses(returned, len(requests)), strict=True):
            if response is not None:
                request.get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _describe(self, error: BaseException) -> str:
        """The exception and the model's own line. The server's paths stay in the log."""
        text = f"The model instance '{self._spec.instance_name}' failed: {type(error).__name__}: {error}"
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if (file := Path(frame.f_code.co_filename)).is_relative_to(self._spec.model_folder):
                return f"{text} ({file.name}, line {line})"
        return text


def load_triton_model(spec: TritonSpec, front: Front) -> TritonRuntime:
    file = Path(spec.file)
    pb_utils._model_dir = str(file.parent)
    sys.path += [str(file.parent), spec.model_folder]
    model_class = getattr(_import_model(file, package_name=str(spec.version)), "TritonPythonModel", None)
    if model_class is None:
        raise HandrailError(f"{file} defines no class TritonPythonModel.")
    for hook in _UNSUPPORTED_HOOKS:
        if callable(getattr(model_class, hook, None)):
            raise HandrailError(f"Handrail does not support TritonPythonModel.{hook}.", ErrorCode.UNSUPPORTED)
    model = model_class()
    if not hasattr(model, "execute"):
        raise HandrailError(f"TritonPythonModel in {file} has no method execute.")
    if hasattr(model, "initialize"):
        model.initialize(_initialize_arguments(spec))
    return TritonRuntime(model, spec)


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
        "model_instance_device_id": "0",
        "model_repository": spec.model_folder,
        "model_version": str(spec.version),
        "model_name": spec.name,
    }


def _checked_responses(returned: object, count: int) -> list[pb_utils.InferenceResponse | None]:
    if not isinstance(returned, list):
        raise TypeError(f"execute() must return a list, not {type(returned).__name__}")
    if len(returned) != count:
        raise ValueError(f"execute() must return one response for each request: {count}, not {len(returned)}")
    for item in returned:
        if item is not None and not isinstance(item, pb_utils.InferenceResponse):
            raise TypeError(f"execute() must return InferenceResponses, not {type(item).__name__}")
    return returned
