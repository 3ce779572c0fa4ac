"""The metrics that Triton models define. They live in the front, so instances share them."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from handrail.core.upstream import ChangeSeries, MetricKind, Series


@dataclass(slots=True)
class SeriesState:
    series: Series
    bucket_counts: list[int]  # of a histogram: not cumulative, and the last has no upper bound
    value: float = 0.0  # of a histogram: the sum


class CustomMetrics:
    def __init__(self) -> None:
        self._states: dict[tuple[str, frozenset[tuple[str, str]]], SeriesState] = {}

    def __iter__(self) -> Iterator[SeriesState]:
        return iter(self._states.values())

    def declare(self, series: Series) -> SeriesState:
        key = (series.family, frozenset(series.labels.items()))
        return self._states.setdefault(key, SeriesState(series, [0] * (len(series.buckets) + 1)))

    def change(self, change: ChangeSeries) -> None:
        state = self.declare(change.series)
        state.value = change.amount if change.replaces else state.value + change.amount
        if state.series.kind is MetricKind.HISTOGRAM:
            state.bucket_counts[bisect_left(state.series.buckets, change.amount)] += 1
