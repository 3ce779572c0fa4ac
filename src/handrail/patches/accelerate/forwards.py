"""Wraps the `forward` of transformers' models, to offer the engine the innermost one of a call.

So a head, a projection or the user's own module around an encoder runs as it is. Nothing here imports torch.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, cast
from weakref import WeakKeyDictionary

from handrail.patches.aliases import Function, classes_defined_in, wrap_method

# Given the original, the model and its arguments. Returns the engine's result, or None.
Offer = Callable[[Function, Any, tuple[Any, ...], dict[str, Any]], Any]


class ThreadState(threading.local):
    """What the patched methods are doing on each thread."""

    is_on_engine = False
    skips_generate = False
    skips_forward = False
    reader: Any = None  # the innermost model whose call is open, which gets the next encoder's output

    @contextmanager
    def having(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)


class ForwardPatches:
    def __init__(self, offer: Offer, thread: ThreadState) -> None:
        self._offer = offer
        self._thread = thread
        self._innermost: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()

    def patch(self, module: ModuleType) -> None:
        name = module.__name__
        if name.startswith("transformers.models.") and ".modeling_" in name:
            base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
            for kind in classes_defined_in(module):
                if base in kind.__mro__:
                    wrap_method(kind, "forward", self._accelerated)
        elif getattr(embedder := vars(module).get("SentenceTransformer"), "__module__", None) == name:
            wrap_method(cast(type, embedder), "encode", self._pooling)

    def _accelerated(self, original: Function) -> Function:
        is_compiling = getattr(getattr(sys.modules["torch"], "compiler", None), "is_compiling", bool)

        @functools.wraps(original)
        def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._thread.skips_forward:
                return original(model, *args, **kwargs)
            if model not in self._innermost:
                self._innermost[model] = is_innermost(model)
            if not (self._innermost[model] or generates(model)):
                with self._thread.having(reader=model):
                    return original(model, *args, **kwargs)
            with self._thread.having(skips_forward=True):
                result = None if generates(model) else self._offer(original, model, args, kwargs)
                return original(model, *args, **kwargs) if result is None else result

        return forward

    def _pooling(self, original: Function) -> Function:
        @functools.wraps(original)
        def encode(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Any other `output_value`, which may be given by position, hands out the tokens' rows.
            pools = (
                len(args) <= 1 and kwargs.get("output_value", "sentence_embedding") == "sentence_embedding"
            )
            with self._thread.having(reader=model if pools else None):
                return original(model, *args, **kwargs)

        return encode


def generates(model: Any) -> bool:
    generation = sys.modules.get("transformers.generation.utils")
    return generation is not None and generation.GenerationMixin in type(model).__mro__


def is_innermost(model: Any) -> bool:
    """Among the models that take tokens or pixels. Some call their stack of layers a model too."""
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    models: Any = (one for one in model.modules() if isinstance(one, base))
    takers = [one for one in models if one.main_input_name in inspect.signature(one.forward).parameters]
    return takers == [model]
