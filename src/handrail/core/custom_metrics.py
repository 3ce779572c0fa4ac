"""The metrics that Triton models define. They live in the front, so instances share them.

Prometheus drops a whole page for one bad line, so whatever could spoil the page is refused here.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from handrail.core.errors import HandrailError
from handrail.core.upstream import ChangeSeries, DeclareFamily, MetricKind, Series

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


@dataclass(slots=True)
class _FamilyState:
    first: DeclareFamily  # its description is the one that is shown
    owners: set[object] = field(default_factory=set)


class CustomMetrics:
    def __init__(self) -> None:
        self._states: dict[tuple[str, frozenset[tuple[str, str]]], SeriesState] = {}
        self._families: dict[str, _FamilyState] = {}  # by each name that the family's lines have on the page

    def __iter__(self) -> Iterator[SeriesState]:
        return iter(self._states.values())

    def declare_family(self, family: DeclareFamily, owner: object = None) -> None:
        check_family(family.name, family.description)
        suffixes = ("", "_bucket", "_count", "_sum") if family.kind is MetricKind.HISTOGRAM else ("",)
        names = [family.name + suffix for suffix in suffixes]
        for known in (self._families[name].first for name in names if name in self._families):
            if known.name != family.name:
                raise HandrailError(f"The metric '{family.name}' clashes with the metric '{known.name}'.")
            if known.kind is not family.kind:
                raise HandrailError(f"The metric '{family.name}' is already a {known.kind.value}.")
        if family.name not in self._families:
            self._families |= dict.fromkeys(names, _FamilyState(family))
        self._families[family.name].owners.add(owner)

    def declare(self, series: Series, owner: object = None) -> SeriesState:
        self.declare_family(DeclareFamily(series.family, series.description, series.kind), owner)
        if (state := self._states.get(key := _key_of(series))) is None:
            state = self._states[key] = self._admit(series)
        if series.buckets != state.series.buckets:
            known = list(state.series.buckets)
            raise HandrailError(f"The metric '{series.family}' already has these labels and buckets {known}.")
        state.owners.add(owner)
        return state

    def change(self, change: ChangeSeries) -> None:
        state = self._states.get(_key_of(change.series)) or self.declare(change.series)
        state.value = change.amount if change.replaces else state.value + change.amount
        if state.series.kind is MetricKind.HISTOGRAM:
            state.bucket_counts[bisect_left(state.series.buckets, change.amount)] += 1

    def release(self, owner: object) -> None:
        """A family or a series goes with its last owner."""
        for table in (self._states, self._families):
            for state in table.values():
                state.owners.discard(owner)
        self._states = {key: state for key, state in self._states.items() if state.owners}
        self._families = {name: state for name, state in self._families.items() if state.owners}

    def _admit(self, series: Series) -> SeriesState:
        _check_labels(series)
        if not all(low < high for low, high in pairwise((-math.inf, *series.buckets, math.inf))):
            raise HandrailError(f"The buckets of the metric '{series.family}' must be ascending numbers.")
        if len(self._states) >= MAX_SERIES:
            raise HandrailError(f"Models may have {MAX_SERIES} metric series in all; use fewer label values.")
        description = self._families[series.family].first.description
        return SeriesState(replace(series, description=description), [0] * (len(series.buckets) + 1))


def check_family(name: str, description: str) -> None:
    if not _FAMILY_NAME.fullmatch(name):
        raise HandrailError(f"The metric name {name!r} must match {_FAMILY_NAME.pattern}.")
    if name.startswith(_SERVER_PREFIXES):
        prefixes = ", ".join(_SERVER_PREFIXES)
        raise HandrailError(f"The metric name '{name}' starts as the server's own do: {prefixes}.")
    if _SURROGATE.search(description):
        raise HandrailError(f"The description of the metric '{name}' is not valid Unicode.")


def _key_of(series: Series) -> tuple[str, frozenset[tuple[str, str]]]:
    """To Prometheus, an empty label is no label."""
    return series.family, frozenset(label for label in series.labels.items() if label[1])


def _check_labels(series: Series) -> None:
    for name, value in series.labels.items():
        if not _LABEL_NAME.fullmatch(name) or (name == "le" and series.kind is MetricKind.HISTOGRAM):
            raise HandrailError(f"Prometheus does not allow the label {name!r} on '{series.family}'.")
        if _SURROGATE.search(value):
            raise HandrailError(f"The label '{name}' of the metric '{series.family}' is not valid Unicode.")
