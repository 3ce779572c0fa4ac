"""Ways to cut a tower's inputs into tiles, so that a long video holds up other requests for one at a time.

No model says which is sound. The proof takes the first whose tiles give the features of the whole.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Any]
# Takes the most tiles that are wanted. It gives none for inputs of another form.
Cutter = Callable[[Inputs, int], list[Inputs]]


def _cut_stacks(axis: int, inputs: Inputs, most: int) -> list[Inputs]:
    """Crops or frames that are stacked along an axis of every input, but for one that counts them."""
    counts = {name: one for name, one in inputs.items() if getattr(one, "shape", None) == (1,)}
    stacks = {name: one for name, one in inputs.items() if name not in counts}
    sizes = {
        one.shape[axis] if isinstance(one, Tensor) and one.dim() > axis else 0 for one in stacks.values()
    }
    if len(sizes) != 1 or not (size := sizes.pop()) or any(one != size for one in counts.values()):
        return []
    return [
        dict(zip(stacks, parts, strict=True))
        | {name: torch.tensor([parts[0].shape[axis]]) for name in counts}
        for parts in zip(*(one.chunk(min(most, size), axis) for one in stacks.values()), strict=True)
    ]


def _cut_grids(inputs: Inputs, most: int) -> list[Inputs]:
    """One table of patches, and the frames, height and width of each picture in it."""
    if len(inputs) != 2 or not all(isinstance(one, Tensor) and one.dim() > 1 for one in inputs.values()):
        return []
    grid_name, pixel_name = sorted(inputs, key=lambda name: not name.endswith("grid_thw"))
    grids, pixels = inputs[grid_name], inputs[pixel_name]
    if not grid_name.endswith("grid_thw") or int(grids.prod(1).sum()) != len(pixels):
        return []
    cut = []
    for frames, height, width in grids.tolist():
        step = max(len(pixels) // most // (height * width), 1)
        cut += [(min(step, frames - first), height, width) for first in range(0, frames, step)]
    parts = pixels.split([frames * height * width for frames, height, width in cut])
    return [
        {pixel_name: part, grid_name: torch.tensor([grid], dtype=grids.dtype)}
        for part, grid in zip(parts, cut, strict=True)
    ]


CUTTERS: tuple[Cutter, ...] = (_cut_grids, partial(_cut_stacks, 0), partial(_cut_stacks, 1))
