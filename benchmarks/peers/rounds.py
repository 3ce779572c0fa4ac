"""Runs one row: every side in turn, round after round."""

import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http.client import HTTPException

import httpx

from benchmarks.peers.results import Outcome, Series
from benchmarks.peers.rows import Lineup, Row, Side, SideError

KEPT_SHARE = 0.85  # of its program's best speed in the first round, for a setting to run the others
SETTLING_SECONDS = 0.1  # for the last side's threads to stop spinning


def run_row(row: Row, lineup: Lineup, rounds: int) -> Outcome:
    started = time.perf_counter()
    series = {side: Series(side.name, side.setting) for side in lineup.sides}
    outcome = Outcome(row, list(series.values()), dict(lineup.missing), lineup.cost, rounds, 0)
    running = list(lineup.sides)

    @contextmanager
    def dropped_if_failing(side: Side) -> Iterator[None]:
        try:
            yield
        except (SideError, OSError, HTTPException, httpx.HTTPError, subprocess.CalledProcessError) as error:
            running.remove(side)
            outcome.missing[_label(side)] = f"failed: {error}"
            _tell(row, "failed", side, str(error))

    seed = secrets.randbits(32)
    for side in list(running):
        with dropped_if_failing(side):
            side.warm_up(seed)
    for number in range(1, rounds + 1):
        for side in running[:: 1 if number % 2 else -1]:
            time.sleep(SETTLING_SECONDS)
            with dropped_if_failing(side):
                series[side].readings.append(reading := side.measure(seed + number))
                _tell(row, f"round {number}", side, f"{reading.value:.5g} {row.unit}  {reading.note}")
        if number == 1:
            running[:] = _contenders({side: outcome.speed(series[side].median) for side in running})
    return replace(outcome, seconds=time.perf_counter() - started)


def _contenders(speeds: dict[Side, float]) -> list[Side]:
    return [
        side
        for side, speed in speeds.items()
        if speed >= KEPT_SHARE * max(speeds[other] for other in speeds if other.name == side.name)
    ]


def _label(side: Side) -> str:
    return f"{side.name} ({side.setting})" if side.setting else side.name


def _tell(row: Row, stage: str, side: Side, text: str) -> None:
    print(f"{row.key}  {stage}  {_label(side)}: {text}", file=sys.stderr, flush=True)
