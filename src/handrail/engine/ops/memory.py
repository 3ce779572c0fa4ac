"""Memory in huge pages. A step reads every weight once, so with small pages it misses the TLB on each."""

import mmap
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from threading import Lock

import torch
from torch import Tensor

_HUGE_PAGE = 2**21
_CACHE_LINE = 64


class Arena:
    """Lays arrays end to end, as many are smaller than a page. A region is freed with its last array."""

    def __init__(self, region_bytes: int) -> None:
        self._region_bytes = region_bytes
        self._free = torch.empty(0, dtype=torch.uint8)
        self._lock = Lock()

    def allocate(self, size: int) -> Tensor:
        """uint8 [size]"""
        with self._lock:
            if size > len(self._free):
                self._free = reserve(max(size, self._region_bytes))
            taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken

    def copy(self, tensor: Tensor) -> memoryview:
        """The tensor's bytes."""
        place = self.allocate(tensor.nbytes).numpy()
        place[:] = tensor.detach().numpy().ravel().view("uint8")
        return place.data


class Workspace:
    """Memory for a step's activations. Given back to the system, it would fault in again page by page."""

    def __init__(self) -> None:
        self._spare: deque[Tensor] = deque(maxlen=2)  # two of an encoder's steps may run at once

    @contextmanager
    def lend(self, sizes: Sequence[int]) -> Iterator[list[memoryview]]:
        """So many bytes each. A second borrower, as beside a tower that has paused, gets other memory."""
        starts = [0, *accumulate(size + -size % _CACHE_LINE for size in sizes)]
        try:
            region = self._spare.pop()
        except IndexError:
            region = reserve(starts[-1])
        if len(region) < starts[-1]:
            region = reserve(max(starts[-1], 2 * len(region)))
        whole = region.numpy().data
        yield [whole[start : start + size] for start, size in zip(starts, sizes, strict=False)]
        self._spare.append(region)


def reserve(size: int) -> Tensor:
    """uint8 [size], which takes up memory only as it is written."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has them, and not every build of it
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    return whole[-whole.data_ptr() % _HUGE_PAGE :][:size]
