"""Top-k, top-p, min-p, typical-p and the draw itself, for many rows at once and with fixed shapes.

Any number of tokens may tie at a threshold, and with 16-bit logits many do. So top-k and top-p yield
no list of tokens, but a cutoff: all above it stay, and so do the first so many that equal it.
A row is cut into blocks. Tokens above top-k's cutoff lie in the k blocks with the highest peaks, so
only those are weighed; elsewhere ties are just counted. The draw finds a block, then a token in it.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from handrail.engine.ops.devices import upload
from handrail.engine.sampling import Sampler

BLOCK = 128  # tokens; a count of them fits in a byte


class FilterKind(NamedTuple):
    """Rows of one kind go together, so that none makes another pay for a sort."""

    has_top_k: bool
    sorts_for_top_p: bool
    has_typical_p: bool


class Filters(NamedTuple):
    """One row's numbers for one draw. A share that keeps every token is infinite, to be beyond rounding."""

    temperature: float
    top_k: int  # 0 is no limit
    top_p: float
    min_p: float
    typical_p: float
    point: float

    @classmethod
    def of(cls, sampler: Sampler, width: int) -> "Filters":
        top_k = sampler.top_k if 0 < sampler.top_k < width else 0
        top_p, typical_p = (share if share < 1 else np.inf for share in (sampler.top_p, sampler.typical_p))
        return cls(sampler.temperature, top_k, top_p, sampler.min_p, typical_p, sampler.next_point())

    @property
    def kind(self) -> FilterKind:
        return FilterKind(self.top_k > 0, not self.top_k and self.top_p < 1, self.typical_p < 1)


class _Weigher:
    """Turns scores, [rows, any], into weights in double precision, of which a row's largest is 1."""

    def __init__(self, best: Tensor, temperature: Tensor) -> None:
        self._best = best.double()
        self._temperature = temperature
        self.least: Tensor | None = None  # min-p
        self.typical: tuple[Tensor, Tensor] | None = None  # the mean logarithm, and how far one may stray

    def logarithms(self, scores: Tensor) -> Tensor:
        return (scores - self._best).div_(self._temperature)

    def __call__(self, scores: Tensor) -> Tensor:
        logarithms = self.logarithms(scores)
        if self.typical is not None:
            mean, reach = self.typical
            logarithms.masked_fill_((logarithms - mean).abs_() > reach, -torch.inf)
        weights = logarithms.exp_()
        return weights if self.least is None else weights.masked_fill_(weights < self.least, 0)


def sample_rows(scores: Tensor, greedy: Tensor, filters: list[Filters]) -> Tensor:
    """scores: [rows, whole blocks]; greedy: [rows], their best tokens. The filters are of one kind."""
    table = upload(np.array(filters, np.float64), scores.device)
    temperature, top_k, top_p, min_p, typical_p, point = table.split(1, dim=1)
    weigh = _Weigher(scores.gather(1, greedy[:, None]), temperature)
    blocks = scores.unflatten(1, (-1, BLOCK))
    most = max(one.top_k for one in filters)
    heads, head_blocks = _find_heads(blocks, most)

    ranked = heads.topk(most).values if most else None
    cutoff = ranked.gather(1, top_k.long() - 1) if ranked is not None else torch.full_like(point, -torch.inf)
    ties = _count(blocks, cutoff) if most else point.new_zeros(blocks.shape[:2])  # [rows, blocks]
    if any(one.top_p < 1 for one in filters):
        ranked = scores.sort(descending=True).values if ranked is None else ranked
        cutoff, room = _find_nucleus(ranked, cutoff, ties, top_p, weigh)
        ties = _count(blocks, cutoff)
        ties = (room - ties.cumsum(1) + ties).clamp_(min=0).fmin(ties)
    if any(one.min_p for one in filters):
        weigh.least = min_p
    if filters[0].kind.has_typical_p:
        weigh.typical = _find_typical(heads, cutoff, ties, typical_p, weigh)

    masses = weigh(heads).masked_fill_(heads <= cutoff, 0).unflatten(1, (-1, BLOCK)).sum(2)
    tied = ties * weigh(cutoff)
    masses = tied.add_(masses) if head_blocks is None else tied.scatter_add_(1, head_blocks, masses)
    block, rest = _search(masses, point * masses.sum(1, keepdim=True), right=True)
    inside = _gather_blocks(blocks, block)
    is_tie = inside == cutoff
    dropped = (inside < cutoff) | (is_tie & (is_tie.cumsum(1) > ties.gather(1, block)))
    weights = weigh(inside).masked_fill_(dropped, 0)
    place, _ = _search(weights, rest, right=True)
    # Logits that are not numbers leave no token with a weight.
    return torch.where(weights.gather(1, place)[:, 0] > 0, place.add(block, alpha=BLOCK)[:, 0], greedy)


def _find_heads(blocks: Tensor, top_k: int) -> tuple[Tensor, Tensor | None]:
    """The scores of the blocks that hold each row's best `top_k`; and those blocks, unless they are all."""
    if not 0 < top_k < blocks.shape[1]:
        return blocks.flatten(1), None
    chosen = blocks.amax(2).topk(top_k).indices
    return _gather_blocks(blocks, chosen), chosen


def _find_nucleus(
    ranked: Tensor, cutoff: Tensor, ties: Tensor, share: Tensor, weigh: _Weigher
) -> tuple[Tensor, Tensor]:
    """The new cutoff, and how many tokens that equal it may stay. `ranked` falls to the old one or below."""
    weights = weigh(ranked).masked_fill_(ranked <= cutoff, 0)
    wanted = share * weights.sum(1, keepdim=True).addcmul_(ties.sum(1, keepdim=True), weigh(cutoff))
    cutoff = ranked.gather(1, _search_long(weights, wanted)).maximum(cutoff)
    above = weights.masked_fill_(ranked <= cutoff, 0).sum(1, keepdim=True)
    return cutoff, ((wanted - above) / weigh(cutoff)).ceil_().clamp_(min=1)


def _find_typical(
    heads: Tensor, cutoff: Tensor, ties: Tensor, share: Tensor, weigh: _Weigher
) -> tuple[Tensor, Tensor]:
    """The tokens at the cutoff stay or go together, so one column stands for them all."""
    above = weigh(heads).masked_fill_(heads <= cutoff, 0)
    weights = torch.cat([above, weigh(cutoff) * ties.sum(1, keepdim=True)], 1)
    logarithms = torch.cat([weigh.logarithms(heads), weigh.logarithms(cutoff)], 1)
    total = weights.sum(1, keepdim=True)
    mean = (weights * logarithms).nansum(1, keepdim=True) / total
    distances, order = (logarithms - mean).abs_().masked_fill_(weights == 0, torch.inf).sort()
    return mean, distances.gather(1, _search_long(weights.gather(1, order), share * total))


def _count(blocks: Tensor, score: Tensor) -> Tensor:
    """How often each block holds its row's score. A wider sum would first widen every flag."""
    return (blocks == score[:, :, None]).view(torch.uint8).sum(2, dtype=torch.uint8).double()


def _gather_blocks(blocks: Tensor, chosen: Tensor) -> Tensor:
    return blocks.gather(1, chosen[:, :, None].expand(-1, -1, BLOCK)).flatten(1)


def _search(weights: Tensor, wanted: Tensor, *, right: bool = False) -> tuple[Tensor, Tensor]:
    """The column in which each row's running sum reaches `wanted`, and how much is wanted of that column."""
    bounds = weights.cumsum(1)
    column = torch.searchsorted(bounds, wanted, right=right).clamp_(max=weights.shape[1] - 1)
    return column, wanted - pad(bounds, (1, 0)).gather(1, column)


def _search_long(weights: Tensor, wanted: Tensor) -> Tensor:
    """In two levels, since a GPU's running sum along a long row is slow."""
    width = weights.shape[1]
    if width <= BLOCK:
        return _search(weights, wanted)[0]
    blocks = (pad(weights, (0, -width % BLOCK)) if width % BLOCK else weights).unflatten(1, (-1, BLOCK))
    block, rest = _search(blocks.sum(2), wanted)
    place, _ = _search(_gather_blocks(blocks, block), rest)
    return place.add_(block, alpha=BLOCK).clamp_(max=width - 1)
