"""Finds code in a model's path that is not the libraries' own: hooks, and replaced functions."""

import sys
from collections.abc import Iterator
from functools import cache, partial
from types import FunctionType
from typing import Any

from torch import nn
from transformers import GenerationMixin

from handrail.runtimes.accelerate.reasons import UnfitError

_LIBRARIES = {
    *("bitsandbytes", "handrail", "huggingface_hub", "kernels", "peft", "torch", "transformers"),
    *("typing_extensions", *sys.stdlib_module_names),
}
# transformers leaves the first in place once it has collected hidden states. The second is for training.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")


def check_global_hooks() -> None:
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise UnfitError("a forward hook is registered for all modules")


def check_class(kind: Any) -> None:
    if not isinstance(kind.forward, FunctionType):
        raise UnfitError(f"{kind.__name__}.forward has been replaced")
    for name, member in _members(kind):
        # A wrapper around generate() has run by now.
        if isinstance(member, FunctionType) and name != "generate" and not _is_from_library(member):
            raise UnfitError(f"'{name}' has been replaced in {kind.__name__} or its module")


def check_module(name: str, module: nn.Module) -> list[str] | None:
    """Returns the adapter for each row, if PEFT has hooked `adapter_names=` to the module."""
    kind: type = type(module)
    adapter_names = None
    for key in _overridable_names(kind).intersection(vars(module)):
        if callable(value := vars(module)[key]):
            is_restored = getattr(value, "__func__", None) is getattr(kind, key) and value.__self__ is module
            if not is_restored:
                raise UnfitError(f"'{key}' has been replaced on {describe(name)}")
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if isinstance(hook, partial) and _is_named(hook.func, "_adapter_names_pre_forward_hook"):
            adapter_names = list(hook.keywords["adapter_names"])
        elif not _is_named(hook, *_IDLE_HOOKS):
            raise UnfitError(f"{describe(name)} has a forward hook")
    return adapter_names


def describe(name: str) -> str:
    return f"the module '{name}'" if name else "the model"


@cache
def _overridable_names(kind: type) -> frozenset[str]:
    return frozenset(dir(kind)) - {"generate"}


def _members(kind: type[nn.Module]) -> Iterator[tuple[str, object]]:
    yield "forward", kind.forward
    if kind.__module__.startswith("transformers.models."):
        yield from vars(kind).items()
        yield from vars(sys.modules[kind.__module__]).items()
    if issubclass(kind, GenerationMixin):
        yield from ((name, getattr(kind, name)) for name in vars(GenerationMixin))


def _is_named(hook: object, *names: str) -> bool:
    return isinstance(hook, FunctionType) and hook.__name__ in names and _is_from_library(hook)


def _is_from_library(function: object) -> bool:
    """By its globals, as `functools.wraps` copies `__module__`."""
    while isinstance(function, FunctionType):
        if function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return False
        function = getattr(function, "__wrapped__", None)
    return True
