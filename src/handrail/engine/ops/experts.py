"""What the layers of experts share on every device. A pair is a token and one of its experts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import gcd
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from handrail.engine.ops.interface import ExpertNorm, LazyExperts
from handrail.engine.ops.matrices import FourBitMatrix, Matrix, as_floats, stack_matrices

_Routes = TypeVar("_Routes")


@dataclass(frozen=True, slots=True)
class RoutedExperts(Generic[_Routes]):
    """A product takes a row for each token or for each pair, the routes, and perhaps the shares.

    It gives a row for each pair, token by token; with shares, their weighted sum for each token.
    """

    route: Callable[[Tensor], _Routes]
    up: Callable[[Tensor, _Routes, Tensor | None], Tensor]
    activate: Callable[[Tensor], Tensor]
    down: Callable[[Tensor, _Routes, Tensor | None], Tensor]
    norm: ExpertNorm | None

    def __call__(self, rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        routes = self.route(chosen)
        inner = self.activate(self.up(rows, routes, None)).to(rows.dtype).contiguous()
        if self.norm is None:
            return self.down(inner, routes, shares)
        return mix_pairs(self.norm(self.down(inner, routes, None), chosen.flatten()), shares).to(rows.dtype)


def mix_pairs(pairs: Tensor, shares: Tensor) -> Tensor:
    """[pairs, width] and [tokens, choices] -> [tokens, width]"""
    return (pairs.view(*shares.shape, pairs.shape[1]) * shares[:, :, None]).sum(1).to(pairs.dtype)


def stack_experts(lazy: LazyExperts, outputs: int, device: torch.device) -> Matrix:
    """[experts * outputs, inputs]: each is padded with zeros to so many. Floats are never held twice."""
    first = lazy.read(0)
    if isinstance(first, FourBitMatrix):
        return stack_matrices([_pad(lazy.read(at), outputs).to(device) for at in range(lazy.experts)])
    stack = torch.empty(lazy.experts, outputs, lazy.inputs, dtype=first.dtype, device=device)
    stack[:, lazy.outputs :] = 0
    for at in range(lazy.experts):
        own = as_floats(lazy.read(at) if at else first).detach()
        stack = stack.to(torch.promote_types(stack.dtype, own.dtype))
        stack[at, : lazy.outputs] = own
    return stack.flatten(0, 1)


@dataclass(frozen=True, slots=True)
class UnreadStack:
    """What `stack_experts` would give, to be read in pieces."""

    lazy: LazyExperts
    outputs: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.lazy.experts * self.outputs, self.lazy.inputs))

    def split(self, outputs: int) -> Iterator[Matrix]:
        """A piece may hold the end of one expert and the start of the next."""
        run, waiting = gcd(outputs, self.outputs), list[Matrix]()
        for at in range(self.lazy.experts):
            for piece in _pad(self.lazy.read(at), self.outputs).split(run):
                waiting.append(piece)
                if len(waiting) * run == outputs:
                    yield stack_matrices(waiting)
                    waiting = []
        if waiting:
            yield stack_matrices(waiting)


def _pad(matrix: Matrix, outputs: int) -> Matrix:
    below = (0, 0, 0, outputs - matrix.shape[0])
    if isinstance(matrix, Tensor):
        return functional.pad(matrix, below)
    return replace(
        matrix, codes=functional.pad(matrix.codes, below), scales=functional.pad(matrix.scales, below)
    )
