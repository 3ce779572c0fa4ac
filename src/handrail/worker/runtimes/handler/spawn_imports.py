"""Lets a process that `multiprocessing` spawns unpickle the handler's functions.

They are pickled under a module name that no ordinary import can find.
"""

import json
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from types import ModuleType

from handrail.core.specs import HandlerSpec
from handrail.worker.runtimes.handler.loading import HANDLER_VARIABLE, import_handler, module_name


class _HandlerImporter:
    def __init__(self, spec: HandlerSpec) -> None:
        self._spec = spec

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_handlers = name == module_name(self._spec).partition(".")[0]
        return spec_from_loader(name, self) if is_handlers else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.meta_path.remove(self)
        del sys.modules[module.__name__]
        handler = import_handler(self._spec)
        sys.modules.setdefault(module.__name__, handler)


def make_handler_importable() -> None:
    if described := os.environ.get(HANDLER_VARIABLE):
        sys.meta_path.insert(0, _HandlerImporter(HandlerSpec(*json.loads(described))))
