"""What the engine's runtime and transformers' have in common: the calls they take, and how those fail."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from handrail.core.errors import ErrorCode, HandrailError, reportable
from handrail.core.events import Done
from handrail.core.requests import GenerationRequest, LoadAdapter, TokenizeRequest, UnloadAdapter
from handrail.core.runtime import Call
from handrail.core.specs import EngineSpec
from handrail.engine.engine import TooLongError
from handrail.worker.runtimes.generate.adapters import AdapterRegistry
from handrail.worker.runtimes.generate.preparation import Preparation, RequestGroups
from handrail.worker.runtimes.generate.replies.defaults import GenerationDefaults
from handrail.worker.runtimes.generate.tokenizers import Tokenizers
from handrail.worker.runtimes.generate.tokens import TextEncoder


class Variant(Protocol):
    """All that a runtime needs to answer as the base model, or with one adapter."""

    @property
    def text(self) -> TextEncoder: ...


_Variant = TypeVar("_Variant", bound=Variant)


class GenerationRuntime(ABC, Generic[_Variant]):
    def __init__(self, spec: EngineSpec, tokenizers: Tokenizers, details: dict[str, str]) -> None:
        self._tokenizers = tokenizers
        self._context = context = tokenizers.context
        self._groups = RequestGroups()
        self._base = self._load_variant(None, tokenizers.base, tokenizers.defaults)
        self._adapters = AdapterRegistry(spec, self._base, self._read_adapter)
        self._changing = threading.Lock()  # so that a retry does not undo a later load
        text = self._adapters.default.text
        self.details = details | {
            "context": f"{context.prompt_tokens} tokens{context.remedy}",
            # The playground offers uploads by these words.
            "reads": "text, images, video" if text.sees_video else "text, images" if text.sees else "text",
        }

    def execute(self, calls: Sequence[Call]) -> None:
        for call in calls:
            threading.Thread(target=self._answer, args=(call,), name="prepare", daemon=True).start()

    @abstractmethod
    def _load_variant(self, folder: Path | None, text: TextEncoder, defaults: GenerationDefaults) -> _Variant:
        """`folder` is an adapter's, or None for the base."""

    @abstractmethod
    def _generate(self, call: Call) -> None: ...

    def _read_adapter(self, folder: Path) -> _Variant:
        text = self._tokenizers.encoder_of(folder)
        return self._load_variant(folder, text, self._tokenizers.defaults_of(folder, text))

    def _load_adapter(self, call: Call, name: str, folder: str) -> None:
        self._adapters.load(name, folder)

    def _retry_adapter(self, call: Call, name: str | None) -> None:
        """Its folder may be back."""
        if name not in self._adapters.unread:
            return
        with self._changing:
            try:
                if name and (folder := self._adapters.unread.get(name)):
                    self._load_adapter(call, name, folder)
            except HandrailError as error:
                raise HandrailError(error.message, ErrorCode.UNAVAILABLE) from error

    def _answer(self, call: Call) -> None:
        try:
            match call.request:
                case TokenizeRequest(generation):
                    self._retry_adapter(call, generation.adapter)
                    text = self._adapters.find(generation.adapter).text
                    call.finish(text.tokenize(Preparation(generation, lambda: call.cancelled, call.scope)))
                case LoadAdapter(name, folder):
                    with self._changing:
                        self._load_adapter(call, name, folder)
                    call.finish(Done())
                case UnloadAdapter(name):
                    with self._changing:
                        self._adapters.unload(name)
                    call.finish(Done())
                # No name is bound to the request: that would keep each choice's own copy of the prompt.
                case GenerationRequest(adapter=adapter):
                    self._retry_adapter(call, adapter)
                    self._generate(call)
                case other:
                    raise TypeError(type(other).__name__)
        except TooLongError as error:
            message = f"{error.message.removesuffix('.')}{self._context.remedy}."
            call.fail(HandrailError(message, ErrorCode.TOO_LONG))
        except Exception as error:
            call.fail(reportable(error))
