"""What the engine's runtime and transformers' have in common: the calls they take, and how those fail."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Done
from handrail.core.requests import LoadAdapter, TokenizeRequest, UnloadAdapter
from handrail.core.runtime import Call
from handrail.engine.engine import TooLongError
from handrail.worker.runtimes.generate.adapters import AdapterRegistry
from handrail.worker.runtimes.generate.engine_loop import fail_unexpectedly
from handrail.worker.runtimes.generate.preparation import Preparation


class GenerationRuntime(ABC):
    _adapters: AdapterRegistry[Any]
    _remedy: str  # names the flag, if one makes the context shorter than the model's own

    def execute(self, calls: Sequence[Call]) -> None:
        for call in calls:
            threading.Thread(target=self._answer, args=(call,), name="prepare", daemon=True).start()

    @abstractmethod
    def _generate(self, call: Call) -> None: ...

    def _load_adapter(self, call: Call, name: str, folder: str) -> None:
        self._adapters.load(name, folder)

    def _answer(self, call: Call) -> None:
        try:
            match call.request:
                case TokenizeRequest(generation):
                    text = self._adapters.find(generation.adapter).text
                    call.finish(text.tokenize(Preparation(generation, lambda: call.cancelled)))
                case LoadAdapter(name, folder):
                    self._load_adapter(call, name, folder)
                    call.finish(Done())
                case UnloadAdapter(name):
                    self._adapters.unload(name)
                    call.finish(Done())
                case _:
                    self._generate(call)
        except TooLongError as error:
            call.fail(HandrailError(f"{error.message.removesuffix('.')}{self._remedy}.", ErrorCode.TOO_LONG))
        except HandrailError as error:
            call.fail(error)
        except Exception:
            fail_unexpectedly(call)

    def _name_inputs(self) -> str:
        """The playground offers uploads by these words."""
        text = self._adapters.default.text
        if not text.sees:
            return "text"
        return "text, images, video" if hasattr(text.processor, "video_processor") else "text, images"
