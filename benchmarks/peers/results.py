"""The raw readings, as they are saved, and the figures that follow from them."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import msgspec

from benchmarks.peers.rows import OURS, SECONDS, Cost, Reading, Row


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    setting: str
    readings: list[Reading] = field(default_factory=list)  # one for each round

    @property
    def values(self) -> list[float]:
        return [reading.value for reading in self.readings]

    @property
    def median(self) -> float:
        return median(self.values)


@dataclass(frozen=True, slots=True)
class Outcome:
    row: Row
    series: list[Series]
    missing: dict[str, str]
    cost: Cost | None
    rounds: int
    seconds: float  # that the row took, with its warm-up

    def speed(self, value: float) -> float:
        return 1 / value if self.row.unit == SECONDS else value

    @property
    def best(self) -> dict[str, Series]:
        """Each program's fastest setting among those that ran every round, fastest first."""
        whole = (one for one in self.series if len(one.readings) == self.rounds)
        best: dict[str, Series] = {}
        for one in sorted(whole, key=lambda one: -self.speed(one.median)):
            best.setdefault(one.name, one)
        return best

    @property
    def rival(self) -> Series | None:
        """The fastest of the peers that the required ratio refers to."""
        return next((one for name, one in self.best.items() if name not in (OURS, *self.row.asides)), None)

    @property
    def ratio(self) -> float | None:
        ours, rival = self.best.get(OURS), self.rival
        return self.speed(ours.median) / self.speed(rival.median) if ours and rival else None

    @property
    def falls_short(self) -> bool:
        return self.ratio is None or self.ratio < (self.row.required or 0)


@dataclass(frozen=True, slots=True)
class Results:
    machine: str
    ceilings: Cost | None
    outcomes: dict[str, Outcome]

    def save(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        part = file.with_name(f"{file.name}.part")
        part.write_bytes(msgspec.json.format(msgspec.json.encode(self)))
        part.replace(file)


def read_results(file: Path) -> Results:
    return msgspec.json.decode(file.read_bytes(), type=Results)
