"""Imports a handler as Inference Endpoints does, and calls it once for each request."""

import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import HandlerResult
from handrail.core.requests import HandlerRequest
from handrail.core.runtime import Call
from handrail.core.specs import HandlerSpec
from handrail.runtimes.handler.bodies import parse_body
from handrail.runtimes.handler.results import check_accept, render_result

logger = logging.getLogger("handrail")


class HandlerRuntime:
    def __init__(self, handler: Callable[[Any], Any], *, task: str | None = None) -> None:
        self.details: dict[str, str] = {}
        self._handler = handler
        self._task = os.environ.get("HF_TASK", "") if task is None else task

    def execute(self, calls: Sequence[Call]) -> None:
        for call in calls:
            assert isinstance(call.request, HandlerRequest)
            try:
                call.finish(self._answer(call.request))
            except HandrailError as error:
                call.fail(error)

    def close(self) -> None:
        """A handler has no shutdown hook."""

    def _answer(self, request: HandlerRequest) -> HandlerResult:
        check_accept(request.accept)
        data = parse_body(request, self._task)
        try:
            result = self._handler(data)
        except HandrailError:  # a built-in handler's refusal, which has its own code
            raise
        except Exception as error:
            logger.exception("The handler raised an exception.")
            # InferenceClient reads this text to decide on a retry, so nothing is added to it.
            raise HandrailError(str(error) or type(error).__name__, ErrorCode.USER_CODE) from error
        return render_result(result)


def load_handler(spec: HandlerSpec) -> HandlerRuntime:
    file = Path(spec.file)
    sys.path.insert(0, str(file.parent))
    # The vendor's container registers the module under this name, and pickled objects record it.
    loader = SourceFileLoader(f"{file.stem}.{spec.class_name}", spec.file)
    module_spec = importlib.util.spec_from_file_location(loader.name, file, loader=loader)
    assert module_spec
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    loader.exec_module(module)
    if not hasattr(module, spec.class_name):
        raise HandrailError(f"{file} defines no class {spec.class_name}.")
    handler = getattr(module, spec.class_name)(str(file.parent))
    if not callable(handler):
        raise HandrailError(f"{spec.class_name} in {file} has no __call__ method.")
    return HandlerRuntime(handler)
