"""How a caller tells the layers of its batch and their share of the threads.

These cannot be arguments, as transformers hands its own on only in some models.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class BatchLayout(NamedTuple):
    lengths: Sequence[int] = ()  # if any, the batch's one sequence stands for these, end to end
    computes_padding: bool = False


_layout: ContextVar[BatchLayout] = ContextVar("batch_layout")
_sharers = ContextVar("sharers", default=1)


def current_layout() -> BatchLayout:
    return _layout.get(BatchLayout())


@contextmanager
def laid_out(layout: BatchLayout) -> Iterator[None]:
    token = _layout.set(layout)
    try:
        yield
    finally:
        _layout.reset(token)


def count_threads(total: int) -> int:
    return max(total // _sharers.get(), 1)


@contextmanager
def sharing_threads(steps: int) -> Iterator[None]:
    """So many steps run at once, and each takes its part of the threads."""
    token = _sharers.set(steps)
    try:
        yield
    finally:
        _sharers.reset(token)
