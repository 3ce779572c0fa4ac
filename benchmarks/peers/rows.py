"""What a row of the table is, and who takes part in it."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

OURS = "Handrail"
SECONDS = "s"


class SideError(Exception):
    """A side could not run, or did not do the work."""


@dataclass(frozen=True, slots=True)
class Row:
    key: str
    title: str
    unit: str  # more is better, except in SECONDS
    required: float | None
    asides: tuple[str, ...] = ()  # peers that are shown, but that the required ratio does not refer to


@dataclass(frozen=True, slots=True)
class Cost:
    """The least that Handrail must read and compute for one token or one frame.

    An operation on 16-bit integers counts as two on 8-bit ones.
    """

    bytes_read: float
    integer_operations: float
    float_operations: float


@dataclass(frozen=True, slots=True)
class Reading:
    value: float
    note: str = ""
    version: str = ""


@dataclass(frozen=True, slots=True)
class Side:
    """One program with one choice of settings."""

    name: str
    setting: str
    measure: Callable[[int], Reading]  # takes a seed, which is the same for every side of a round
    warm_up: Callable[[int], object] = lambda seed: None


@dataclass(frozen=True, slots=True)
class Lineup:
    sides: list[Side]
    missing: dict[str, str] = field(default_factory=dict)  # the reason for each
    cost: Cost | None = None


@dataclass(frozen=True, slots=True)
class Inputs:
    peers: Path
    clip: Path | None
    video_handler: Path | None
    load_seconds: int


@dataclass(frozen=True, slots=True)
class Group:
    """Rows that share their processes. `open` leaves those on the stack, and gives each row's lineup."""

    rows: Iterable[Row]
    open: Callable[[Inputs, ExitStack], Callable[[Row], Lineup]]
