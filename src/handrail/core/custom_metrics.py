"""The metrics that Triton models define. They live in the front, so instances share them.

Prometheus drops a whole page for one bad line, so whatever could spoil the page is refused here.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from handrail.core.errors import HandrailError
from handrail.core.upstream import ChangeSeries, MetricKind, Series

MAX_SERIES = 10_000

_SERVER_PREFIXES = ("nv_inference_", "handrail_", "inf_batch_current_size", "inf_queue_size")
_FAMILY_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(slots=True)
class SeriesState:
    series: Series
    bucket_counts: list[int]  # of a histogram: not cumulative, and the last has no upper bound
    value: float = 0.0  # of a histogram: the sum
    owners: set[object] = field(default_factory=set)  # the loaded models that have declared it


class CustomMetrics:
    def __init__(self) -> None:
        self._states: dict[tuple[str, frozenset[tuple[str, str]]], SeriesState] = {}
        self._families: dict[str, Series] = {}  # by each name that the family's lines have on the page

    def __iter__(self) -> Iterator[SeriesState]:
        return iter(self._states.values())

    def declare(self, series: Series) -> SeriesState:
        # To Prometheus, an empty label is no label.
        key = (series.family, frozenset(label for label in series.labels.items() if label[1]))
        if key not in self._states:
            self._admit(series)
            self._states[key] = SeriesState(series, [0] * (len(series.buckets) + 1))
        state = self._states[key]
        _check_same_kind(state.series, series)
        if series.buckets != state.series.buckets:
            known = list(state.series.buckets)
            raise HandrailError(f"The metric '{series.family}' already has these labels and buckets {known}.")
        return state

    def change(self, change: ChangeSeries) -> None:
        """The series has been declared."""
        state = self.declare(change.series)
        state.value = change.amount if change.replaces else state.value + change.amount
        if state.series.kind is MetricKind.HISTOGRAM:
            state.bucket_counts[bisect_left(state.series.buckets, change.amount)] += 1

    def release(self, owner: object) -> None:
        """A series goes with its last owner, and a family with its last series."""
        for key, state in list(self._states.items()):
            if owner in state.owners:
                state.owners.remove(owner)
                if not state.owners:
                    del self._states[key]
        left = {family for family, _ in self._states}
        self._families = {name: series for name, series in self._families.items() if series.family in left}

    def _admit(self, series: Series) -> None:
        check_family(series.family, series.description)
        _check_labels(series)
        if not all(low < high for low, high in pairwise((-math.inf, *series.buckets, math.inf))):
            raise HandrailError(f"The buckets of the metric '{series.family}' must be ascending numbers.")
        if len(self._states) >= MAX_SERIES:
            raise HandrailError(f"Models may have {MAX_SERIES} metric series in all; use fewer label values.")
        suffixes = ("", "_bucket", "_count", "_sum") if series.kind is MetricKind.HISTOGRAM else ("",)
        names = [series.family + suffix for suffix in suffixes]
        for known in filter(None, map(self._families.get, names)):
            if known.family != series.family:
                raise HandrailError(f"The metric '{series.family}' clashes with the metric '{known.family}'.")
            _check_same_kind(known, series)
        self._families.update(dict.fromkeys(names, series))


def check_family(name: str, description: str) -> None:
    if not _FAMILY_NAME.fullmatch(name):
        raise HandrailError(f"The metric name {name!r} must match {_FAMILY_NAME.pattern}.")
    if name.startswith(_SERVER_PREFIXES):
        prefixes = ", ".join(_SERVER_PREFIXES)
        raise HandrailError(f"The metric name '{name}' starts as the server's own do: {prefixes}.")
    if _SURROGATE.search(description):
        raise HandrailError(f"The description of the metric '{name}' is not valid Unicode.")


def _check_labels(series: Series) -> None:
    for name, value in series.labels.items():
        if not _LABEL_NAME.fullmatch(name) or (name == "le" and series.kind is MetricKind.HISTOGRAM):
            raise HandrailError(f"Prometheus does not allow the label {name!r} on '{series.family}'.")
        if _SURROGATE.search(value):
            raise HandrailError(f"The label '{name}' of the metric '{series.family}' is not valid Unicode.")


def _check_same_kind(known: Series, series: Series) -> None:
    if known.kind is not series.kind:
        raise HandrailError(f"The metric '{series.family}' is already a {known.kind.value}.")
