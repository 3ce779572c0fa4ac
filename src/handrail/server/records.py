"""What is recorded of a request on either protocol: its id, its line in the log, its count and its time."""

import logging
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from random import getrandbits

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from handrail.logs.lines import REQUEST_LOGGER

UNMATCHED = "unmatched"  # the label of whatever reached no route, so that no client's text becomes one

Status = int | str  # HTTP's number, or the name of gRPC's code

_WELL_FORMED_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)

_logger = logging.getLogger(REQUEST_LOGGER)


def choose_request_id(offered: bytes | None) -> bytes:
    """An id is no secret, so it need not cost a system call."""
    return offered if offered and _WELL_FORMED_ID.fullmatch(offered) else b"%032x" % getrandbits(128)


def is_failure(status: Status) -> bool:
    return status >= 400 if isinstance(status, int) else status != "OK"


def log_request(method: str, path: str, status: Status, seconds: float, client: str) -> None:
    """Never an error's message, which may quote a prompt."""
    duration_ms = round(seconds * 1000, 2)
    fields = {"method": method, "path": path, "status": status, "duration_ms": duration_ms, "client": client}
    level = logging.WARNING if is_failure(status) else logging.INFO
    _logger.log(level, "%s %s %s %s ms client=%s", *fields.values(), extra={"fields": fields})


@dataclass(slots=True)
class _Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(_BOUNDS_S) + 1))  # each bucket's own
    total_s: float = 0.0


class RequestCounts(Collector):
    """Plain numbers, as prometheus-client's own take a lock for each change. Only the loop touches them."""

    def __init__(self, protocol: str, label_names: tuple[str, ...]) -> None:
        self._prefix = f"handrail_{protocol}"
        self._label_names = (*label_names, "status")
        self._series: dict[tuple[Status, ...], _Histogram] = {}

    def count(self, labels: tuple[Status, ...], seconds: float) -> None:
        """The status is the last label. The caller keeps each to a fixed set of values."""
        series = self._series.get(labels)
        if series is None:
            series = self._series[labels] = _Histogram()
        series.counts[bisect_left(_BOUNDS_S, seconds)] += 1
        series.total_s += seconds

    def collect(self) -> Iterator[Metric]:
        prefix, names = self._prefix, self._label_names
        requests = CounterMetricFamily(f"{prefix}_requests", "Requests that have ended.", labels=names)
        errors = CounterMetricFamily(f"{prefix}_errors", "Requests that ended in an error.", labels=names)
        durations = HistogramMetricFamily(
            f"{prefix}_request_duration_seconds", "Time from arrival to the answer's end.", labels=names
        )
        bounds = [*map(str, _BOUNDS_S), "+Inf"]
        for labels, series in self._series.items():
            values, totals = [*map(str, labels)], [*accumulate(series.counts)]
            requests.add_metric(values, totals[-1])
            if is_failure(labels[-1]):
                errors.add_metric(values, totals[-1])
            durations.add_metric(values, [*zip(bounds, totals, strict=True)], series.total_s)
        yield from (requests, errors, durations)
