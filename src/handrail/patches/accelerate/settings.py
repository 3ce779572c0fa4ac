"""What a live module computes with beside its parameters and buffers, in a form that can be compared."""

import inspect
from collections.abc import Mapping
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import transformers
from torch import Tensor, nn

_PLAIN_TYPES = {bool, int, float, str, type(None)}
# No logit depends on these, and handlers set some of them for every request.
_IDLE_OPTIONS = {"architectures", "bos_token_id", "eos_token_id", "pad_token_id", "use_cache"}
# rope_deltas is a note that generate() leaves for itself.
_IDLE_SETTINGS = {"rope_deltas", "gradient_checkpointing", "padding_idx", "training", "vocab_size"}


class SettingsReader:
    """For one look at a model, as it reads each config once."""

    def __init__(self) -> None:
        self._configs: dict[int, object] = {}

    def read(self, module: nn.Module) -> dict[str, object]:
        if isinstance(module, nn.Linear):
            return {}  # its weights say it all
        kind: type = type(module)
        own = _constructor_names(kind)
        # Loading, PEFT and handlers all leave notes on a model.
        has_notes = isinstance(module, transformers.PreTrainedModel)
        return {
            key: self._freeze(value)
            for key, value in vars(module).items()
            if key in own or key == "config" or not (has_notes or key[0] == "_" or hasattr(kind, key))
            if key not in _IDLE_SETTINGS
        }

    def _freeze(self, value: Any) -> object:
        """Of an object whose contents cannot be compared, its type is left."""
        if type(value) in _PLAIN_TYPES or isinstance(value, FunctionType | BuiltinFunctionType):
            return getattr(value, "__code__", value)
        if isinstance(value, transformers.PreTrainedConfig):
            if id(value) not in self._configs:
                self._configs[id(value)] = _without_idle_options(value.to_dict()), value._attn_implementation
            return self._configs[id(value)]
        if isinstance(value, Mapping):
            return {key: self._freeze(one) for key, one in value.items()}
        if isinstance(value, list | tuple):
            return [self._freeze(one) for one in value]
        if isinstance(value, MethodType):
            return value.__func__
        if isinstance(value, partial):
            return self._freeze([value.func, value.args, value.keywords])
        return value.tolist() if isinstance(value, Tensor) and not value.is_meta else type(value)


@cache
def _constructor_names(kind: type) -> frozenset[str]:
    """All that the constructors in the model's own file mention."""
    own = (vars(one) for one in kind.__mro__ if one.__module__.startswith("transformers.models."))
    codes = (inspect.unwrap(one["__init__"]).__code__ for one in own if "__init__" in one)
    return frozenset(name for code in codes for name in code.co_names)


def _without_idle_options(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_idle_options(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _IDLE_OPTIONS
    }
