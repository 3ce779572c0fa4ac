"""What the kernels' launchers share."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Card:
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most that one program may use


_INTERPRETER = Card((8, 0), 1, 163 * 2**10)


@cache
def card_of(device: torch.device) -> Card:
    """Triton's interpreter runs the kernels on a CPU, for tests."""
    if device.type == "cpu":
        return _INTERPRETER
    facts: Any = torch.cuda.get_device_properties(device)
    return Card((facts.major, facts.minor), facts.multi_processor_count, facts.shared_memory_per_block_optin)


class Product(Protocol):
    def __call__(self, rows: Tensor, out: Tensor, added: Tensor | None) -> None:
        """out = rows @ weight.T + added. `out` may be a slice of columns.

        added: a bias [outputs], or [rows, outputs], which may be `out` itself.
        """


@triton.jit
def _set_one(place: tl.tensor) -> None:
    tl.store(place, 1)


def try_kernel(device: torch.device) -> None:
    """Raises whatever keeps Triton from compiling and launching here."""
    place = torch.zeros(1, dtype=torch.int32, device=device)
    with torch.cuda.device_of(place):
        _set_one[(1,)](place)
    if not place.item():
        raise RuntimeError("a kernel had no effect")
