"""Imports and builds a handler as Inference Endpoints does."""

import importlib.util
import inspect
import json
import logging
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from handrail.core.errors import HandrailError
from handrail.core.specs import HandlerSpec

logger = logging.getLogger("handrail")

HANDLER_VARIABLE = "_HANDRAIL_HANDLER"  # tells the worker's children what it loaded
_PACKAGE = "_handrail_model"  # the model's folder, as relative imports see it


def module_name(spec: HandlerSpec) -> str:
    """The container registers the module under this name, and pickled objects record it."""
    return os.environ.get("HF_MODULE_NAME") or f"{Path(spec.file).stem}.{spec.class_name}"


def import_handler(spec: HandlerSpec) -> ModuleType:
    file, folder = Path(spec.file), Path(spec.model_folder)
    sys.path.insert(0, str(folder))
    if file.parent != folder:
        # Last: the vendor's container leaves it out, so its files must not hide an installed package.
        sys.path.append(str(file.parent))
    module = _import_file(file, module_name(spec), _register_packages(folder, file.parent))
    _answer_to_plain_name(module, file)
    return module


def build_handler(spec: HandlerSpec) -> Callable[[Any], Any]:
    os.environ[HANDLER_VARIABLE] = json.dumps([spec.file, spec.class_name, spec.folder])
    file, folder, module = spec.file, Path(spec.model_folder), import_handler(spec)
    if not hasattr(module, spec.class_name):
        raise HandrailError(f"{file} defines no class {spec.class_name}.")
    if spec.class_name == "PreTrainedPipeline":
        logger.warning("PreTrainedPipeline is the legacy form of an EndpointHandler in handler.py.")
    constructor = getattr(module, spec.class_name)
    handler: Callable[[Any], Any] = constructor(str(folder)) if _takes_folder(constructor) else constructor()
    if not callable(handler):
        raise HandrailError(f"{spec.class_name} in {file} has no __call__ method.")
    return handler


def _register_packages(folder: Path, parent: Path) -> str:
    """Make a package of each folder from the model's down to the file's, and name the last."""
    if parent == folder or not parent.is_relative_to(folder):
        name = _PACKAGE
    else:
        name = f"{_register_packages(folder, parent.parent)}.{parent.name.replace('.', '_')}"
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(parent)]
    sys.modules[name] = importlib.util.module_from_spec(spec)
    return name


def _import_file(file: Path, name: str, package: str) -> ModuleType:
    """Relative imports go by the module's spec, which leaves its `__name__` free to be the container's."""
    loader = SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(
        f"{package}.{file.stem.replace('.', '_')}", file, loader=loader
    )
    assert spec
    module = sys.modules[name] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    module.__name__ = name
    # Not through cached bytecode, which misses an edit made within a second that keeps the file's size.
    exec(loader.source_to_code(file.read_bytes(), str(file)), vars(module))
    return module


def _answer_to_plain_name(module: ModuleType, file: Path) -> None:
    """Pickling an object of `handler.X` imports `handler`, which would run the file again with no package.

    Only now that it has run: a sibling that imports it back while it loads needs that second run.
    """
    if file.stem.isidentifier() and file.stem not in sys.modules:
        found = importlib.util.find_spec(file.stem)
        if found and found.origin == str(file):
            sys.modules[file.stem] = module


def _takes_folder(constructor: Callable[..., object]) -> bool:
    """Decided by signature: trying one way and then the other could hide a TypeError, or load twice."""
    try:
        parameters = inspect.signature(constructor).parameters.values()
    except (TypeError, ValueError):
        return True
    return any(one.kind not in (one.KEYWORD_ONLY, one.VAR_KEYWORD) for one in parameters)
