"""A parameter that the engine's operations hold, inside modules that stay transformers' own.

`generate`, PEFT and remote code may do anything with a weight. Products and look-ups go to the engine's
operations. Any other use reads the checkpoint's floats, which that copy of the model uses from then on.
"""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.integrations.moe import ExpertsInterface

from handrail.engine.ops.interface import Experts, Linear

PACKED_EXPERTS = "handrail_packed"


@dataclass(slots=True, eq=False)
class PackedForms:
    """All the copies of a model share these."""

    read: Callable[[], Tensor]  # in the parameter's shape, type and place
    linear: Linear | None = None
    is_transposed: bool = False  # the parameter is [inputs, outputs]
    table: Tensor | None = None  # embeddings, in the checkpoint's type
    experts: Experts | None = None  # the whole layer that this stack of matrices belongs to
    _floats: Callable[[], Tensor | None] = lambda: None

    def read_floats(self) -> Tensor:
        if (floats := self._floats()) is None:
            self._floats = weakref.ref(floats := self.read())
        return floats


@dataclass(slots=True)
class _Held:
    """A weight shares these with its `data` and its transpose."""

    forms: PackedForms
    floats: Tensor | None = None


class PackedWeight(Tensor):
    _held: _Held
    _is_flipped: bool  # it is the parameter's transpose

    @staticmethod
    def wrap(forms: PackedForms, shape: torch.Size, like: Tensor) -> Any:
        """A parameter, of the type and on the device of `like`."""
        return nn.Parameter(_make(_Held(forms), shape, like, is_flipped=False), requires_grad=False)

    @property
    def forms(self) -> PackedForms | None:
        """None once it is floats, which may have been edited."""
        return self._held.forms if self._held.floats is None else None

    def unpack(self) -> None:
        """Becomes a plain parameter, wherever it is tied. Other copies of the model may share its memory."""
        torch.utils.swap_tensors(self, nn.Parameter(self._as_floats(), requires_grad=False))

    def __deepcopy__(self, memo: Any) -> Any:
        copied = _make(replace(self._held), self.shape, self, is_flipped=self._is_flipped)
        return nn.Parameter(copied, requires_grad=False)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = _compute(function, args, kwargs or {})
            return function(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return _make(args[0]._held, args[0].shape, args[0], is_flipped=args[0]._is_flipped)
        args, kwargs = tree_map_only(cls, cls._as_floats, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _as_floats(self) -> Tensor:
        if self._held.floats is None:
            self._held.floats = self._held.forms.read_floats()
        return self._held.floats.T if self._is_flipped else self._held.floats


def _make(held: _Held, shape: Any, like: Tensor, *, is_flipped: bool) -> PackedWeight:
    weight: Any = Tensor._make_wrapper_subclass(PackedWeight, shape, dtype=like.dtype, device=like.device)
    weight._held, weight._is_flipped = held, is_flipped
    return weight  # type: ignore[no-any-return]


def _compute(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """None unless it is one of the uses that need no floats."""
    match args:
        case (PackedWeight(ndim=2) as weight,) if function in (Tensor.t, Tensor.T.__get__):  # type: ignore[attr-defined]
            return _make(weight._held, weight.shape[::-1], weight, is_flipped=not weight._is_flipped)
        case (ids, PackedWeight(forms=PackedForms(table=Tensor() as table), _is_flipped=False) as weight) if (
            function is functional.embedding and not kwargs.get("max_norm")
        ):
            return functional.embedding(ids, table).to(weight.dtype)
        case (rows, PackedWeight() as weight, *bias) if function is functional.linear:
            return _multiply(rows, weight, bias[0] if bias else kwargs.get("bias"), is_transposed=False)
        case (rows, PackedWeight() as weight) if function in (torch.matmul, Tensor.matmul) and not kwargs:
            return _multiply(rows, weight, None, is_transposed=True)
        case (bias, rows, PackedWeight() as weight) if function is torch.addmm and not kwargs:
            return _multiply(rows, weight, bias, is_transposed=True)
    return None


def _multiply(
    rows: Tensor, weight: PackedWeight, bias: Tensor | None, *, is_transposed: bool
) -> Tensor | None:
    """is_transposed: the product takes the weight as [inputs, outputs]."""
    forms = weight.forms
    if not (forms and forms.linear) or (forms.is_transposed != weight._is_flipped) != is_transposed:
        return None
    outputs, inputs = weight.shape[:: -1 if is_transposed else 1]
    if type(rows) is PackedWeight or rows.dtype is not weight.dtype or rows.shape[-1:] != (inputs,):
        return None
    flat = rows.detach().reshape(-1, inputs).contiguous()
    result = (forms.linear(flat) if len(flat) else flat.new_empty(0)).view(*rows.shape[:-1], outputs)
    return result if bias is None else result + bias


def _run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """An adapter may have put floats in the place of either stack."""
    stacks = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    up, down = (one.forms if isinstance(one, PackedWeight) else None for one in stacks)
    if not (up and down and up.experts):
        return inspect.unwrap(type(module).forward)(module, hidden_states, top_k_index, top_k_weights)
    rows = hidden_states.to(stacks[0].dtype).contiguous()
    return up.experts(rows, top_k_index.long(), top_k_weights).to(hidden_states.dtype)


ExpertsInterface.register(PACKED_EXPERTS, _run_experts)
