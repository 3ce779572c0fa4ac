"""Arranges for transformers' `generate` and `forward` to be replaced when the user's code imports them.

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
from handrail.patches.accelerate.fallback import (
    FallbackError,
    raise_if_signalled,
    reason_for,
    reason_for_call,
)
from handrail.patches.accelerate.forwards import ForwardPatches, ThreadState, generates, is_innermost
from handrail.patches.accelerate.native_resources import release_openmp_threads
from handrail.patches.aliases import Function, patch_on_import, wrap_method
from handrail.patches.scopes import Scopes
from handrail.patches.user_code_lock import UserCodeLock

if TYPE_CHECKING:
    from handrail.patches.accelerate.dispatch import Dispatcher

logger = logging.getLogger("handrail")

_GENERATION = "transformers.generation.utils"
_MODELS = "transformers.modeling_utils"
_WHISPER = "transformers.models.whisper.generation_whisper"
_OLDEST_TRANSFORMERS, _NEXT_TRANSFORMERS = (5, 27), (6, 0)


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
        self._thread = ThreadState()
        self._forwards = ForwardPatches(self._offer_forward, self._thread)
        self._pid = os.getpid()

    def prepare(self) -> None:
        """Pack the models that exist by now, so that the first request does not wait for that."""
        outcomes = [f"{type(model).__name__} {self._pack(model)}" for model in _find_models()]
        self.details["accelerate"] = "; ".join(outcomes) or "no model of transformers is loaded yet"
        release_openmp_threads()

    def patch(self, module: ModuleType) -> None:
        """Is given each module of transformers and of sentence-transformers."""
        self._forwards.patch(module)
        if module.__name__ == _GENERATION:
            wrap_method(module.GenerationMixin, "generate", self._accelerated)
        elif module.__name__ == _WHISPER:  # which calls the other for each window
            wrap_method(module.WhisperGenerationMixin, "generate", self._accelerated)
        elif module.__name__ == _MODELS:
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
            if self._thread.skips_generate:
                return original(model, *args, **kwargs)
            with self._thread.having(skips_forward=True):
                if (result := offer(original, model, args, kwargs)) is not None:
                    return result
                with self._thread.having(skips_generate=True):
                    return original(model, *args, **kwargs)

        return generate

    def _offer(self, original: Function, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The engine's result, or None if it does not take the call."""
        if self._is_forked:
            return None
        is_nested, scope = self._thread.is_on_engine, self._scopes.current
        try:
            with self._lock:
                run = self._find_dispatcher().plan(original, model, args, kwargs, scope, is_nested=is_nested)
        except Exception as error:
            raise_if_signalled(error)
            return self._fall_back(model, "generate", reason_for(error))
        on_engine = True
        try:
            with self._thread.having(is_on_engine=True, skips_generate=model.config.is_encoder_decoder):
                return run(self._scopes.calls)
        except FallbackError as error:
            on_engine = False
            return self._fall_back(model, "generate", str(error))
        finally:
            if on_engine:
                self._front.tell(GenerateCalled(on_engine=True))

    def _offer_forward(
        self, original: Function, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._is_forked:
            return None
        try:
            with self._lock:
                encoders = self._find_dispatcher().encoders
            result = encoders.run(original, model, args, kwargs, self._thread.reader)
        except Exception as error:
            raise_if_signalled(error)
            return self._fall_back(model, "forward", reason_for_call(error))
        self._front.tell(GenerateCalled(on_engine=True))
        return result

    def _pack(self, model: Any) -> str:
        try:
            with self._lock, self._thread.having(skips_forward=True):
                return f"on the engine: {self._find_dispatcher().pack(model)}"
        except Exception as error:
            return f"on transformers: {reason_for(error)}"

    def _fall_back(self, model: Any, method: str, reason: str) -> Any:
        notice = f"--accelerate: {type(model).__name__}.{method}() runs on transformers: {reason}."
        with self._lock:
            if notice not in self._told:
                self._told.add(notice)
                logger.warning("%s", notice)
        self._front.tell(GenerateCalled(on_engine=False))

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
    patch_on_import(["sentence_transformers", "transformers"], accelerator.patch)
    return accelerator


def _find_models() -> list[Any]:
    """Those that generate, and the encoders that are no part of one."""
    if (base := getattr(sys.modules.get(_MODELS), "PreTrainedModel", None)) is None:
        return []
    gc.collect()
    # Not isinstance(), which would wake a library's lazy objects.
    models = [one for one in gc.get_objects() if base in type(one).__mro__]
    parts = {part for one in models if generates(one) for part in one.modules()}
    found = [one for one in models if generates(one) or (one not in parts and is_innermost(one))]
    return [one for one in found if not _is_engines_own(one)]


def _is_engines_own(model: Any) -> bool:
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
    return "handrail_slot" in vars(model) or str(attention).startswith("handrail")
