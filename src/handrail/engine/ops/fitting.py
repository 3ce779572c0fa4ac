"""Chooses a matrix's 4-bit codes and scales so that its product with sample rows changes least.

Inputs are rounded one after another, and those still to come make up for each error (GPTQ, by Frantar and
others). That happens within runs of inputs of a bounded length, so the work for a weight is bounded too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import ceil

import torch
from torch import Tensor
from torch.nn import functional

from handrail.engine.ops.interface import LazyMatrices, Prologue
from handrail.engine.ops.matrices import Codebook, FourBitMatrix, Matrix, as_floats, stack_matrices
from handrail.engine.ops.prologues import apply_prologue
from handrail.engine.ops.quantise import GROUP, signed_peaks

_MOST_RUN_GROUPS = 24
_WEIGHTS_AT_ONCE = 2**21
# A short sample has chance correlations, and leaves idle some inputs that other texts use. So each input's
# mean square grows by a share of itself, and by a share of the median.
_DAMPING, _FLOOR = 0.4, 0.7
# Where the outermost level is tried, over a group's largest weight. A negative one mirrors the levels.
_REACHES = (0.86, 0.92, 0.96, 1.0, 1.04, 1.1, -0.95, -1.02)
# Tables give the nearest level for a weight between -2 and 2 times the outermost one.
_TABLE_STEPS = 1024
_TABLE_SIZE = 4 * _TABLE_STEPS


@dataclass(frozen=True, slots=True, eq=False)
class FittableMatrix:
    """One that is packed in four bits, and whose bytes can be written again in their place."""

    lazy: LazyMatrices
    prologue: Prologue
    code: Codebook
    repack: Callable[[Matrix], object]
    save: Callable[[], None]  # to the cache, if there is one
    is_cached: bool  # then it is fitted already
    before_next_product: list[Callable[[Tensor], None]]  # its layer's

    def round_plainly(self) -> None:
        self.repack(stack_matrices(self.lazy.read()))

    def fit(self, rows: Tensor) -> None:
        rows = apply_prologue(self.prologue, rows)
        if 0 < torch.linalg.vector_norm(rows) < torch.inf:
            self.repack(fit_four_bits(stack_matrices(self.lazy.read()), rows, self.code))


def fit_four_bits(weight: Matrix, rows: Tensor, code: Codebook) -> FourBitMatrix:
    """rows: float32 [samples, inputs], finite and not all zero."""
    outputs, inputs = weight.shape
    groups, lengths = ceil(inputs / GROUP), torch.linalg.vector_norm(rows, dim=0)
    turns = _plan_turns(lengths)
    places = turns.flatten().argsort()[: groups * GROUP]  # of each input, among all the turns
    typical = torch.maximum(lengths.median(), 1e-5 * lengths.max())
    factors = (_factorise(rows[:, run.clamp(max=inputs - 1)].mul_((run < inputs) / typical)) for run in turns)
    feedback, importance = map(torch.stack, zip(*factors, strict=True))
    codes = torch.empty(outputs, groups * GROUP // 2, dtype=torch.uint8)
    scales, step = torch.empty(outputs, groups, dtype=torch.float32), ceil(_WEIGHTS_AT_ONCE / inputs)
    pieces = zip(weight.split(step), codes.split(step), scales.split(step), strict=True)
    for piece, own_codes, own_scales in pieces:
        ordered = torch.zeros(*turns.shape, len(own_codes), dtype=torch.float32)
        ordered.flatten(0, 1)[places[:inputs]] = as_floats(piece).T.contiguous().float()
        chosen, sizes = _round_runs(ordered, feedback, importance, code)
        chosen = chosen.flatten(0, 1)[places]
        own_codes[:] = (chosen[::2] << 4 | chosen[1::2]).T
        own_scales[:] = sizes.flatten(0, 1)[places[::GROUP] // GROUP].T
    return FourBitMatrix(code, codes, scales, inputs)


def _plan_turns(lengths: Tensor) -> Tensor:
    """The inputs in the order of their rounding, with some beyond the last: [runs, length].

    Strong ones go first, while there are most others to make up for them. A group stays together.
    """
    runs = ceil(len(lengths) / (_MOST_RUN_GROUPS * GROUP))
    lengths = functional.pad(lengths, (0, -len(lengths) % (runs * GROUP))).view(-1, GROUP)
    groups = lengths.amax(1).argsort(descending=True, stable=True).view(-1, runs).T
    within = lengths.argsort(dim=1, descending=True, stable=True)
    return (groups[..., None] * GROUP + within[groups]).flatten(1)


def _factorise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """For the rows of one run, in units of the median input: errors e cost importance @ (feedback @ e) ** 2.

    feedback: [length, length], lower triangular with ones on its diagonal. importance: [length].
    """
    moments = rows.T @ rows
    moments.diagonal().mul_(1 + _DAMPING).add_(_FLOOR)
    root = torch.linalg.cholesky(moments.flip(0, 1)).flip(0, 1).T
    return root / root.diagonal()[:, None], root.diagonal().square()


def _round_runs(
    errors: Tensor, feedback: Tensor, importance: Tensor, code: Codebook
) -> tuple[Tensor, Tensor]:
    """uint8 codes [runs, length, outputs], and scales [runs, length / GROUP, outputs].

    `errors` comes as the weights, and each becomes its error once it is rounded.
    """
    nearest, levels, _ = _tabulate(code)
    codes, scales = torch.empty_like(errors, dtype=torch.uint8), []
    for first in range(0, errors.shape[1], GROUP):
        own = slice(first, first + GROUP)
        weights, within, costs = errors[:, own].clone(), feedback[:, own, own], importance[:, None, own]
        owed = feedback[:, own, :first] @ errors[:, :first]
        wanted = weights + torch.linalg.solve_triangular(within, owed, upper=False)
        scale = _search_scale(wanted, costs, code)
        steps, places = _steps_for(scale, code), torch.empty_like(weights, dtype=torch.int32)
        left = wanted.clone()
        for at in range(GROUP):
            line = slice(at, at + 1)
            value = torch.baddbmm(wanted[:, line], within[:, line, :at], left[:, :at])
            places[:, line] = place = _find_places(value, steps)
            left[:, line].addcmul_(_take(levels, place), scale, value=-1)
        # With the codes chosen, least squares gives a better scale than the search did.
        chosen = _take(levels, places)
        mixed, goal = within @ chosen, within @ wanted
        scale = ((costs @ (mixed * goal)) / (costs @ mixed.square()).clamp_(min=1e-9)).bfloat16().float()
        errors[:, own].addcmul_(chosen, scale, value=-1)
        codes[:, own] = _take(nearest, places)
        scales.append(scale)
    return codes, torch.cat(scales, dim=1)


def _search_scale(weights: Tensor, costs: Tensor, code: Codebook) -> Tensor:
    """[runs, GROUP, outputs] and [runs, 1, GROUP] -> [runs, 1, outputs]"""
    peaks = signed_peaks(weights, 1) / _outermost(code)
    squares, losses = _tabulate(code)[2], []
    for reach in _REACHES:
        places = _find_places(weights, _steps_for(reach * peaks, code))
        losses.append(reach**2 * (costs @ _take(squares, places)))
    return peaks * torch.tensor(_REACHES, dtype=torch.float32)[torch.stack(losses).min(0).indices]


@cache
def _tabulate(code: Codebook) -> tuple[Tensor, Tensor, Tensor]:
    """For each place: the nearest level's code, that level, and the square of the distance to it."""
    values = ((torch.arange(_TABLE_SIZE) + 0.5) / _TABLE_STEPS - 2) * _outermost(code)
    squares, nearest = (values[:, None] - code.levels).square().min(1)
    return nearest.to(torch.uint8), code.levels[nearest], squares


def _outermost(code: Codebook) -> int:
    """On the side that has more levels."""
    return -8 if code is Codebook.INT4 else 1


def _steps_for(scales: Tensor, code: Codebook) -> Tensor:
    return (_TABLE_STEPS / _outermost(code) / scales).nan_to_num_(0, 0, 0)


def _find_places(weights: Tensor, steps: Tensor) -> Tensor:
    return (weights * steps).add_(_TABLE_SIZE / 2).int().clamp_(0, _TABLE_SIZE - 1)


def _take(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.flatten()).view_as(places)
