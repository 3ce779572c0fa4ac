"""Experts that a model slices out of one parameter and multiplies by itself, as DBRX, JetMoE and Llama 4 do.

Only a product shows how the parameter is cut and which way round its matrices are. The first one comes while
the model is traced at load, and packs them all.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from handrail.core.specs import Weights
from handrail.engine.models.checkpoint import WeightScope, unsupported
from handrail.engine.models.modules.experts import find_experts, name_stacks
from handrail.engine.ops.interface import LazyMatrices, Linear, Matrix


class SlicedExperts:
    def __init__(self, root: WeightScope, name: str, shape: torch.Size) -> None:
        self._root, self.name, self._shape = root, name, shape
        self._layout: tuple[torch.Size, tuple[int, ...]] | None = None
        self._linears: list[Linear] = []
        self._used: set[int] = set()
        self.like = root.ops.place(torch.empty(0))

    @property
    def used_weights(self) -> int:
        """In the experts that have been multiplied by so far."""
        return self._shape.numel() * len(self._used) // max(len(self._linears), 1)

    def multiply(self, rows: Tensor, view: Tensor) -> Tensor:
        """rows @ view, where the view is of the parameter on the meta device."""
        index, rest = divmod(int(view.storage_offset()), view.numel())
        is_whole = view.dim() == 2 and not rest and (view.is_contiguous() or view.T.is_contiguous())
        if not is_whole or self._layout not in (None, (view.shape, view.stride())):
            raise unsupported("use of experts", self.name)
        if self._layout is None:
            self._layout, self._linears = (view.shape, view.stride()), self._pack(view)
        flat = rows.reshape(-1, view.shape[0])
        result = flat.new_zeros(len(flat), view.shape[1])
        # Llama 4 sends every token to every expert, as zeros unless it chose that one.
        if len(live := flat.any(1).nonzero()[:, 0]):
            self._used.add(index)
            result[live] = self._linears[index](flat[live].to(self.like.dtype)).to(result.dtype)
        return result.view(*rows.shape[:-1], view.shape[1])

    def _pack(self, view: Tensor) -> list[Linear]:
        (inputs, outputs), root = view.shape, self._root
        read_all = cache(partial(root.read, self.name, *self._shape))

        def read(index: int) -> list[Matrix]:
            if view.is_contiguous():
                return [read_all().reshape(-1, inputs, outputs)[index].T.contiguous()]
            return [read_all().reshape(-1, outputs, inputs)[index]]

        matrices = (
            LazyMatrices(f"{self.name} {index}", outputs, inputs, partial(read, index))
            for index in range(self._shape.numel() // view.numel())
        )
        return [root.ops.joint_linear(lazy, None, None, root.role) for lazy in matrices]


class StackView:
    """Stands for the parameter or a part of it. Any use but those here fails the load."""

    def __init__(self, experts: SlicedExperts, view: Tensor) -> None:
        self._experts, self._view = experts, view
        self.shape, self.dtype, self.device = view.shape, experts.like.dtype, experts.like.device

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match args:
            case (Tensor() as rows, StackView() as weight) if not kwargs:
                if function is functional.linear:
                    return weight._experts.multiply(rows, weight._view.T)
                if function in (torch.matmul, Tensor.matmul):
                    return weight._experts.multiply(rows, weight._view)
                if function is torch.bmm:
                    pairs = zip(rows, weight._view, strict=True)
                    return torch.stack([weight._experts.multiply(*pair) for pair in pairs])
        return NotImplemented

    def __getitem__(self, index: int | Tensor) -> "StackView":
        return StackView(self._experts, self._view[int(index)])

    def view(self, *shape: Any) -> "StackView":
        return StackView(self._experts, self._view.view(*shape))

    @property
    def T(self) -> "StackView":  # noqa: N802
        return StackView(self._experts, self._view.T)


def exchange_stacks(model: nn.Module, root: WeightScope) -> list[SlicedExperts]:
    """Those that go through transformers' `ExpertsInterface` are left for it, with their norms."""
    stacks: list[SlicedExperts] = []
    if getattr(root.ops, "borrows", False) and root.ops.weights is Weights.EXACT:
        return stacks  # a live model's own floats serve as they are, and would be copied
    others = tuple(f"{name}." for name, _ in find_experts(model))
    for layer, module in model.named_modules():
        if "Expert" not in type(module).__name__ or f"{layer}.".startswith(others):
            continue
        for part, empty in list(module.named_parameters(recurse=False)):
            if empty.dim() > 1:
                stacks.append(SlicedExperts(root, f"{layer}.{part}", empty.shape))
                delattr(module, part)
                vars(module)[part] = StackView(stacks[-1], empty.detach())
    return stacks


@contextmanager
def counting_routed(model: nn.Module, stacks: Sequence[SlicedExperts], root: WeightScope) -> Iterator[None]:
    """Around the first step, whose tokens are all alike. Configs have no one name for a token's experts."""

    def count(name: str, module: Any, args: Any, kwargs: Any) -> None:
        chosen = next(one for one in (*args, *kwargs.values()) if not one.is_floating_point())
        sizes = (getattr(module, part).shape[1:].numel() for part in name_stacks(module))
        root.inventory.routed[name] = chosen.shape[-1] * sum(sizes)

    with ExitStack() as hooks:
        for name, module in find_experts(model):
            hooks.enter_context(module.register_forward_pre_hook(partial(count, name), with_kwargs=True))
        yield
    root.inventory.routed.update({stack.name: stack.used_weights for stack in stacks})
