"""Follows torch's operations through a step, and writes them into a `RowGraph`.

Cells belong to a tensor's storage, so a view and a change in place mean what they do in torch. A tensor
without cells is the same in every step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from handrail.engine.models.lowering.graph import TRACED_ROWS, ZERO, Cells, LoweringError, RowGraph
from handrail.engine.models.lowering.rules import TorchRules
from handrail.engine.models.lowering.stages import LinearStage, LookUpStage, Stage
from handrail.engine.ops.interface import Ops, Role
from handrail.engine.ops.native_linear import NativeLinear

# These move the numbers of their first argument, and change none.
_MOVES = {"cat", "clone", "constant_pad_nd", "flip", "index", "index_select", "repeat", "roll", "stack"}
# Whole numbers pass as floats, which hold any position or token but not what these make of them.
_NOT_WHOLE = {"mul", "pow", "bitwise_and", "bitwise_not", "bitwise_or"}


class StepTracer(TorchDispatchMode):
    most_weights = 2**23  # of a matrix that is a plain parameter; a router is below this

    def __init__(self, ops: Ops) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = RowGraph()
        self.logits: Tensor | None = None  # from the output layer on, operations are only noted
        self.after_output: list[Callable[[Tensor], Tensor]] = []
        self.tables: list[Tensor] = []  # those that it looks into
        self._ops, self._rules, self.is_paused = ops, TorchRules(self.graph), False
        self._storages: WeakKeyDictionary[object, Cells] = WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports it, which takes seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def is_traced(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and tensor.untyped_storage() in self._storages

    def cells(self, tensor: Tensor) -> Cells:
        """A view, which may be written."""
        if (own := self._storages.get(storage := tensor.untyped_storage())) is None:
            own = self._storages[storage] = np.full(storage.nbytes() // tensor.itemsize, ZERO)
        strides = [stride * own.itemsize for stride in tensor.stride()]
        return np.ndarray(tensor.shape, np.int64, own, tensor.storage_offset() * own.itemsize, strides)

    def add_stage(self, stage: Stage, sources: Sequence[Tensor], result: Tensor, *, is_pure: bool) -> None:
        """The tensors have their rows first."""
        if not all(map(self.is_traced, sources)) or result.numel() % TRACED_ROWS:
            raise LoweringError("multiplies rows that are not tokens")
        cells = self.graph.call(
            stage, [*map(self.cells, sources)], result.numel() // TRACED_ROWS, is_pure=is_pure
        )
        self.cells(result)[...] = cells.reshape(result.shape)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [
            one for some in (*args, *kwargs.values()) for one in _as_list(some) if isinstance(one, Tensor)
        ]
        has_logits = self.logits is not None and any(_share_memory(one, self.logits) for one in given)
        if self.is_paused or not (has_logits or any(map(self.is_traced, given))):
            return function(*args, **kwargs)
        with self:
            if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        name = function.overloadpacket.__name__.strip("_")
        if function.is_view or name.startswith(("new_", "unsafe_")) or name.endswith("_like"):
            if name.startswith("rand") or function is torch.ops.aten.view.dtype:
                raise LoweringError(f"uses torch's {name}")
            return function(*args, **kwargs)
        overwrites = function._schema.is_mutable and not self.is_traced(args[0])
        before = (args[0].clone(), *args[1:]) if overwrites else args
        result = function(*args, **kwargs)
        if has_logits:
            self._note(function, given, args, kwargs, result)
        else:
            self._follow(name, function, before, kwargs, result)
        return result

    def _note(self, function: Any, given: list[Tensor], args: Any, kwargs: Any, result: Tensor) -> None:
        is_alone = not any(self.is_traced(one) or _share_memory(one, self.logits) for one in given[1:])
        if torch.Tag.pointwise not in function.tags or given[0] is not args[0] or not is_alone:
            raise LoweringError(f"uses torch's {function.overloadpacket.__name__} on its logits")
        self.after_output.append(partial(_apply, function, args[1:], kwargs))
        self.logits = result

    def _follow(self, name: str, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        first, *others = args
        if name in ("embedding", "index") and not self.is_traced(first) and len(_as_list(others[0])) == 1:
            self.tables.append(first)
            stage = LookUpStage(lambda _, indices: first[indices])
            self.add_stage(stage, _as_list(others[0]), result, is_pure=True)
        elif name in ("mm", "addmm") and not kwargs and self._is_router(*args):
            bias, (rows, weight) = first if name == "addmm" else None, args[-2:]
            self.add_product(weight.T, bias, rows, result)
        elif name == "bmm" and len(first) == 1 < first.shape[2] and self._is_router(others[0], first):
            self.add_product(first[0], None, others[0][0].T, result[0].T)  # Mamba has its tokens in columns
        else:
            found = self._compute(name, function, args, kwargs, result)
            for tensor, cells in zip(_as_list(result), _as_list(found), strict=True):
                if tensor.dtype in (torch.float16, torch.bfloat16):
                    raise LoweringError("rounds to a half type")
                self.cells(tensor)[...] = cells.reshape(tensor.shape)

    def add_product(self, weight: Tensor, bias: Tensor | None, rows: Tensor, result: Tensor) -> None:
        linear = cast(NativeLinear, self._ops.linear(weight.contiguous(), bias, role=Role.ROUTER))
        self.add_stage(LinearStage(linear), [rows], result, is_pure=True)

    def _compute(self, name: str, function: Any, args: Any, kwargs: Any, result: Any) -> Any:
        if name in ("copy", "to_copy"):
            source = args[name == "copy"]
            if result.dtype is torch.bool:
                return self._rules.logical_not(self._rules.logical_not(self.cells(source)))
            if result.is_floating_point() or not source.is_floating_point():
                return np.broadcast_to(self._moved(source).numpy(), result.shape)
        elif name in _MOVES and not any(self.is_traced(one) for some in args[1:] for one in _as_list(some)):
            moved = [*map(self._moved, args[0])] if name in ("cat", "stack") else self._moved(args[0])
            if name != "constant_pad_nd":
                return function(moved, *args[1:], **kwargs).numpy()
            if not any(args[2:]):
                return function(moved, args[1], ZERO).numpy()
        elif (rule := getattr(self._rules, name, None)) and (name not in _NOT_WHOLE or not _is_whole(result)):
            return rule(*map(self._term, args), **{key: self._term(one) for key, one in kwargs.items()})
        raise LoweringError(f"uses torch's {name}")

    def _is_router(self, *operands: Tensor) -> bool:
        """A product with a matrix that is a plain parameter."""
        *bias, _, weight = operands
        is_plain = not any(map(self.is_traced, (*bias, weight))) and all(one.dim() == 1 for one in bias)
        return is_plain and weight.numel() <= self.most_weights

    def _moved(self, tensor: Tensor) -> Tensor:
        if self.is_traced(tensor):
            return torch.from_numpy(self.cells(tensor))
        if tensor.any():
            raise LoweringError("joins constants to its tokens")
        return torch.full(tensor.shape, ZERO)

    def _term(self, argument: object) -> object:
        if not isinstance(argument, Tensor):
            return argument
        return self.cells(argument) if self.is_traced(argument) else argument.float().numpy()


class RefusingReads(TorchFunctionMode):
    """These hand a tensor's numbers to Python without an operation that the tracer would see."""

    def __init__(self, tracer: StepTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = function in (Tensor.tolist, Tensor.numpy, Tensor.__array__)
        if reads and not self._tracer.is_paused and self._tracer.is_traced(args[0]):
            raise LoweringError("reads its tokens' numbers in Python")
        return function(*args, **(kwargs or {}))


def _apply(function: Any, args: Any, kwargs: Any, first: Tensor) -> Any:
    return function(first, *args, **kwargs)


def _is_whole(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype is not torch.bool


def _as_list(some: Any) -> Sequence[Any]:
    return some if isinstance(some, list | tuple) else [some]


def _share_memory(one: Tensor, other: Tensor | None) -> bool:
    return other is not None and one.untyped_storage() is other.untyped_storage()
