"""Arranges for transformers' `generate` to be replaced when the user's code imports it.

Nothing here imports torch: the engine is imported when there is a model for it.
"""

import functools
import gc
import logging
import os
import re
import sys
import threading
from types import ModuleType
from typing import TYPE_CHECKING, Any

from handrail.core.runtime import Front
from handrail.core.specs import Acceleration
from handrail.core.upstream import GenerateCalled
from handrail.engine.stats import StatsReporter
from handrail.patches.accelerate.fallback import FallbackError, raise_if_signalled, reason_for
from handrail.patches.accelerate.native_resources import release_openmp_threads
from handrail.patches.aliases import Function, patch_on_import, wrap_method
from handrail.patches.scopes import Scopes
from handrail.patches.user_code_lock import UserCodeLock

if TYPE_CHECKING:
    from handrail.patches.accelerate.dispatch import Dispatcher

logger = logging.getLogger("handrail")

_GENERATION = "transformers.generation.utils"
_OLDEST_TRANSFORMERS, _NEXT_TRANSFORMERS = (5, 27), (6, 0)


class _ThreadState(threading.local):
    """What generate() is doing on each thread."""

    is_falling_back = False
    is_on_engine = False


class Accelerator:
    def __init__(
        self,
        acceleration: Acceleration,
        front: Front,
        code_lock: UserCodeLock,
        scopes: Scopes,
        stats: StatsReporter | None = None,
    ) -> None:
        self.details: dict[str, str] = {}
        self._acceleration = acceleration
        self._front = front
        self._code_lock = code_lock
        self._scopes = scopes
        self._stats = stats or StatsReporter()
        self._lock = threading.RLock()
        self._dispatcher: Dispatcher | str | None = None  # a text says why there can be none
        self._told: set[str] = set()
        self._thread = _ThreadState()
        self._pid = os.getpid()

    def prepare(self) -> None:
        """Pack the models that exist by now, so that the first request does not wait for that."""
        outcomes = [f"{type(model).__name__} {self._pack(model)}" for model in _find_models()]
        self.details["accelerate"] = "; ".join(outcomes) or "no model with generate() is loaded yet"
        release_openmp_threads()

    def patch(self, module: ModuleType) -> None:
        """Is given each module of transformers."""
        if module.__name__ == _GENERATION:
            wrap_method(module.GenerationMixin, "generate", self._accelerated)
        elif module.__name__ == "transformers.modeling_utils":
            module.PreTrainedModel._apply = self._with_release(module.PreTrainedModel._apply)

    @property
    def _is_forked(self) -> bool:
        """A child has no link to the front, nor the threads that held a lock or drove an engine."""
        return os.getpid() != self._pid

    def _accelerated(self, original: Function) -> Function:
        # A torch.compile() around generate() must not trace the engine.
        compiler = getattr(sys.modules["torch"], "compiler", None)
        offer = compiler.disable(self._offer) if compiler else self._offer

        @functools.wraps(original)
        def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            # transformers calls generate() itself, for an assistant or to heal tokens.
            if self._thread.is_falling_back:
                return original(model, *args, **kwargs)
            if (result := offer(original, model, args, kwargs)) is not None:
                return result
            self._thread.is_falling_back = True
            try:
                return original(model, *args, **kwargs)
            finally:
                self._thread.is_falling_back = False

        return generate

    def _offer(self, original: Function, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The engine's result, or None if it does not take the call."""
        if self._is_forked:
            return None
        run, is_nested, scope = None, self._thread.is_on_engine, self._scopes.current
        try:
            with self._lock:
                run = self._find_dispatcher().plan(original, model, args, kwargs, scope, is_nested=is_nested)
        except Exception as error:
            raise_if_signalled(error)
            self._tell(model, reason_for(error))
        self._front.tell(GenerateCalled(on_engine=run is not None))
        try:
            self._thread.is_on_engine = True
            return None if run is None else run(self._scopes.calls)
        finally:
            self._thread.is_on_engine = is_nested

    def _pack(self, model: Any) -> str:
        try:
            with self._lock:
                return f"on the engine: {self._find_dispatcher().pack(model)}"
        except Exception as error:
            return f"on transformers: {reason_for(error)}"

    def _tell(self, model: Any, reason: str) -> None:
        notice = f"--accelerate: {type(model).__name__}.generate() runs on transformers: {reason}."
        with self._lock:
            if notice not in self._told:
                self._told.add(notice)
                logger.warning("%s", notice)

    def _find_dispatcher(self) -> "Dispatcher":
        if self._dispatcher is None:
            self._dispatcher = self._load_dispatcher()
        if isinstance(self._dispatcher, str):
            raise FallbackError(self._dispatcher)
        return self._dispatcher

    def _load_dispatcher(self) -> "Dispatcher | str":
        version = sys.modules["transformers"].__version__
        if not _OLDEST_TRANSFORMERS <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _NEXT_TRANSFORMERS:
            return f"the engine needs transformers 5.27 or a later 5.x, and this environment has {version}"
        try:
            from handrail.patches.accelerate.dispatch import Dispatcher
        except Exception as error:
            raise_if_signalled(error)
            return f"the engine cannot be imported in this environment ({type(error).__name__}: {error})"
        return Dispatcher(self._acceleration, self._code_lock, self._stats, self._lock)

    def _with_release(self, apply: Function) -> Function:
        """Code moves a model to free the memory that it was in, so the engine must let go at once."""

        @functools.wraps(apply)
        def applied(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = apply(model, *args, **kwargs)
            if (dispatcher := self._dispatcher) and not (isinstance(dispatcher, str) or self._is_forked):
                with self._lock:
                    dispatcher.release_if_moved(model)
            return result

        return applied


def install_accelerator(
    acceleration: Acceleration, front: Front, code_lock: UserCodeLock, scopes: Scopes
) -> Accelerator:
    accelerator = Accelerator(acceleration, front, code_lock, scopes, StatsReporter(front.tell))
    patch_on_import(["transformers"], accelerator.patch)
    return accelerator


def _find_models() -> list[Any]:
    if (generation := sys.modules.get(_GENERATION)) is None:
        return []
    gc.collect()
    # Not isinstance(), which would wake a library's lazy objects.
    models = [one for one in gc.get_objects() if generation.GenerationMixin in type(one).__mro__]
    return [one for one in models if "handrail_slot" not in vars(one)]  # those are the engine's own
