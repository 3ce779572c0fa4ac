"""The slow steps of a start, for a command to show. Unless one watches, they leave no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic


@dataclass(eq=False, slots=True)
class ProgressStep:
    """Any thread may update it."""

    title: str
    began_s: float = field(default_factory=monotonic)
    done_bytes: int = 0
    total_bytes: int = 0
    note: str = ""  # such as the progress bar of a model's own code


# The steps under way, oldest first. Tasks inherit the list from the command that watches it.
_watched: ContextVar[list[ProgressStep] | None] = ContextVar("watched", default=None)


@contextmanager
def watching(steps: list[ProgressStep] | None) -> Iterator[None]:
    token = _watched.set(steps)
    try:
        yield
    finally:
        _watched.reset(token)


def watched_steps() -> list[ProgressStep] | None:
    """A thread does not inherit these, so it is handed them, and calls `watching` itself."""
    return _watched.get()


@contextmanager
def step(title: str) -> Iterator[ProgressStep]:
    steps, current = watched_steps(), ProgressStep(title)
    if steps is None:
        steps = []
    steps.append(current)
    try:
        yield current
    finally:
        steps.remove(current)
