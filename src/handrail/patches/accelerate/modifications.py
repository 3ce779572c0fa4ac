"""Finds code in a model's path that is not the libraries' own: hooks, and replaced functions."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, cache_utils, masking_utils, modeling_rope_utils, modeling_utils
from transformers.integrations import hub_kernels, moe, sdpa_attention

from handrail.patches.accelerate.fallback import FallbackError

_LIBRARIES = {
    *("accelerate", "bitsandbytes", "handrail", "huggingface_hub", "kernels", "peft", "torch"),
    *("sentence_transformers", "transformers", "typing_extensions", *sys.stdlib_module_names),
}
# transformers leaves the first in place once it has collected hidden states. The second is for training.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
# Only those that compute: code often replaces others, such as `torch.load`.
_OPERATORS = {
    "torch": (torch, frozenset(dir(torch._C._VariableFunctions))),
    "torch.Tensor": (torch.Tensor, frozenset(dir(torch._C.TensorBase))),
}
_ATTENTIONS = ("eager", "sdpa", "flex_attention", *(f"flash_attention_{version}" for version in "234"))
_SHARED_CODE: tuple[Any, ...] = (
    *(nn.functional, masking_utils, modeling_rope_utils, sdpa_attention, moe),
    *(cache_utils.Cache, cache_utils.DynamicCache),
    *dict.fromkeys(cache_utils.DYNAMIC_LAYER_TYPE_MAPPING.values()),
)


def runs_users_code(callbacks: list[Any]) -> bool:
    return any(one is not None and not type(one).__module__.startswith("transformers.") for one in callbacks)


def check_torch_modes() -> None:
    if torch._C._is_tracing() or torch._C._len_torch_dispatch_stack():
        raise FallbackError("the call is being traced")
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise FallbackError("autocast is on")
    if torch.get_default_dtype() is not torch.float32 or torch.get_default_device().type != "cpu":
        raise FallbackError("torch's default type or device has been changed")


def check_global_hooks() -> None:
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise FallbackError("a forward hook is registered for all modules")


def check_functions() -> None:
    """Those outside a model's own file that it computes with."""
    for owner_name, (owner, names) in _OPERATORS.items():
        members = vars(owner)
        _check_members(owner_name, ((name, members[name]) for name in members.keys() & names))
    for code in _SHARED_CODE:
        _check_members(code.__name__, vars(code).items())
    _check_members("ROPE_INIT_FUNCTIONS", modeling_rope_utils.ROPE_INIT_FUNCTIONS.items())
    # A default device is a mode too, and is checked by its value.
    for mode in torch.overrides._get_current_function_mode_stack():
        if type(mode).__module__ != "torch.utils._device":
            raise FallbackError(f"the torch function mode {type(mode).__name__} is on")


def check_implementations(model: Any) -> None:
    """The functions that its config names for its attention and its experts."""
    if (attention := model.config._attn_implementation) not in _ATTENTIONS:
        raise FallbackError(f"the engine does not know the attention '{attention}'")
    if attention == "sdpa" and not model._supports_sdpa:  # it has neither soft caps nor sinks
        raise FallbackError("its attention has been forced to be 'sdpa'")
    for registry, name in (
        (modeling_utils.ALL_ATTENTION_FUNCTIONS, attention),
        (masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, attention),
        (moe.ALL_EXPERTS_FUNCTIONS, model.config._experts_implementation),
    ):
        _check_members(type(registry).__name__, [(name, registry.get(name))])


def check_class(kind: Any) -> None:
    if not isinstance(kind.forward, FunctionType):
        raise FallbackError(f"{kind.__name__}.forward has been replaced")
    # A wrapper around generate() has run by now.
    _check_members(f"{kind.__name__} or its module", (one for one in _members(kind) if one[0] != "generate"))


def check_module(name: str, module: nn.Module) -> list[str] | None:
    """Returns the adapter for each row, if PEFT has hooked `adapter_names=` to the module."""
    kind: type = type(module)
    adapter_names = None
    for key in _overridable_names(kind).intersection(vars(module)):
        if callable(value := vars(module)[key]):
            is_restored = getattr(value, "__func__", None) is getattr(kind, key) and value.__self__ is module
            if not is_restored and not (key == "forward" and _is_default_kernel(module, value)):
                raise FallbackError(f"'{key}' has been replaced on {describe(name)}")
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if isinstance(hook, partial) and _is_named(hook.func, "_adapter_names_pre_forward_hook"):
            adapter_names = list(hook.keywords["adapter_names"])
        elif not _is_named(hook, *_IDLE_HOOKS):
            raise FallbackError(f"{describe(name)} has a forward hook")
    return adapter_names


def describe(name: str) -> str:
    return f"the module '{name}'" if name else "the model"


def _check_members(owner: str, members: Iterable[tuple[str, object]]) -> None:
    for name, member in members:
        if callable(member) and not isinstance(member, type) and not _is_from_library(member):
            raise FallbackError(f"'{name}' has been replaced in {owner}")


def _is_default_kernel(module: Any, forward: object) -> bool:
    """As it loads a model onto a GPU, transformers gives norms and activations kernels from the Hub."""
    if (repository := vars(module).get("_kernel_repo")) is None:
        return False
    from kernels import get_loaded_kernels  # type: ignore[attr-defined]  # mypy finds our C folder

    defaults = hub_kernels.get_kernel_mapping_transformers().get(module.kernel_layer_name, {})
    packages = (getattr(kernel.module, "layers", None) for kernel in get_loaded_kernels())
    return repository in defaults.get("cuda", {}).values() and any(
        forward == MethodType(layer.forward, module)
        for package in packages
        if (layer := getattr(package, repository.layer_name, None))
    )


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
    if isinstance(function, partial):
        return _is_from_library(function.func)
    if isinstance(function, MethodType):
        return _is_from_library(function.__func__)
    if not isinstance(function, FunctionType):
        return type(function).__module__.partition(".")[0] in _LIBRARIES
    is_own = function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES
    return is_own and _is_from_library(getattr(function, "__wrapped__", None))
