"""The slow steps of a start, for a command to show. Unless one watches, they leave no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic


@dataclass(eq=False, slots=True)
class Step:
    """Any thread may update it."""

    title: str
    began_s: float = field(default_factory=monotonic)
    done_bytes: int = 0
    total_bytes: int = 0
    note: str = ""  # such as the progress bar of a model's own code


# The steps under way, oldest first. Tasks inherit the list from the command that watches it.
_watched: ContextVar[list[Step]] = ContextVar("watched")


@contextmanager
def watch_steps() -> Iterator[list[Step]]:
    steps: list[Step] = []
    token = _watched.set(steps)
    try:
        yield steps
    finally:
        _watched.reset(token)


def watched_steps() -> list[Step] | None:
    return _watched.get(None)


@contextmanager
def step(title: str) -> Iterator[Step]:
    steps, current = _watched.get([]), Step(title)
    steps.append(current)
    try:
        yield current
    finally:
        steps.remove(current)
