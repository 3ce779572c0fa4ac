"""The requests that have ended: their counts and times by route, and by model and key."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from operator import add

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from handrail.core.phases import Phase, TokenCounts
from handrail.server.records import Status, is_failure
from handrail.timing.record import RequestRecord

HTTP, GRPC = "http", "grpc"
STREAMED = "streamed"  # a request inside a gRPC stream, which is no call of its own

_ROUTE_LABELS = {HTTP: ("method", "route", "status"), GRPC: ("method", "status")}
_BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
_BOUNDS_MS = tuple(bound * 1000 for bound in _BOUNDS_S)
_MAX_UNSORTED_TIMES = 1024

_Labels = tuple[Status, ...]
_Histogram = list[float]  # the count up to each bound, the whole count, and the sum in milliseconds


@dataclass(slots=True)
class _RequestSeries:
    """Times go into their buckets many at once, which takes a fraction of the time."""

    histograms: list[_Histogram]  # one for each of a record's `times_ms`
    unsorted_ms: list[float] = field(default_factory=list)  # those of one request after another's
    tokens: TokenCounts | None = None

    @property
    def total(self) -> _Histogram:
        return self.histograms[-1]

    def sort_times(self) -> None:
        for index, histogram in enumerate(self.histograms):
            times_ms = sorted(self.unsorted_ms[index :: len(self.histograms)])
            counts = (bisect_right(times_ms, bound) for bound in _BOUNDS_MS)
            histogram[:] = map(add, histogram, (*counts, len(times_ms), sum(times_ms)))
        self.unsorted_ms.clear()


class RequestCounts(Collector):
    """Plain numbers, as prometheus-client's own take a lock for each change. Only the loop touches them.

    One table has every label, and is summed at a scrape, so that a request costs one look-up.
    """

    def __init__(self) -> None:
        self._series: dict[tuple[str, _Labels, str, str, tuple[Phase, ...]], _RequestSeries] = {}

    def count(self, protocol: str, labels: _Labels, record: RequestRecord) -> None:
        """The status is the last label. The caller keeps each to a fixed set of values."""
        key = (protocol, labels, record.model, record.key, record.phases)
        if (series := self._series.get(key)) is None:
            series = self._series[key] = _RequestSeries([[0] * (len(_BOUNDS_S) + 2) for _ in record.times_ms])
        series.unsorted_ms += record.times_ms
        if len(series.unsorted_ms) >= _MAX_UNSORTED_TIMES:
            series.sort_times()
        if record.tokens:
            series.tokens = record.tokens + (series.tokens or TokenCounts())

    def collect(self) -> Iterator[Metric]:
        for series in self._series.values():
            if series.unsorted_ms:
                series.sort_times()
        for protocol in _ROUTE_LABELS:
            yield from self._by_route(protocol)
        yield from self._by_model()

    def _by_route(self, protocol: str) -> Iterator[Metric]:
        prefix, names = f"handrail_{protocol}", _ROUTE_LABELS[protocol]
        totals = [(key[1], series.total) for key, series in self._series.items() if key[0] == protocol]
        counts = [(labels, total[-2]) for labels, total in totals]
        errors = [(labels, count) for labels, count in counts if is_failure(labels[-1])]
        yield _counter(f"{prefix}_requests", "Requests that have ended.", names, counts)
        yield _counter(f"{prefix}_errors", "Requests that ended in an error.", names, errors)
        description = "Time from arrival to the answer's end."
        yield _histogram(f"{prefix}_request_duration_seconds", description, names, totals)

    def _by_model(self) -> Iterator[Metric]:
        rows = []
        phases: list[tuple[_Labels, _Histogram]] = []
        for (_, labels, model, key, reached), series in self._series.items():
            if model:
                rows.append(((model, key), labels[-1], series))
                phases += zip(
                    [(model, key, one.value) for one in reached], series.histograms[:-1], strict=True
                )
        yield _counter(
            "handrail_model_requests",
            "Requests to a model that have ended.",
            ("model", "key", "status"),
            (((*who, status), series.total[-2]) for who, status, series in rows),
        )
        yield _histogram(
            "handrail_model_request_duration_seconds",
            "Time from arrival to the answer's end.",
            ("model", "key"),
            ((who, series.total) for who, _, series in rows),
        )
        yield _histogram(
            "handrail_model_request_phase_seconds",
            "Time that a request spent in a phase, if it reached that.",
            ("model", "key", "phase"),
            phases,
        )
        tokens = [(who, asdict(series.tokens)) for who, _, series in rows if series.tokens]
        yield _counter(
            "handrail_model_request_tokens",
            "Tokens of the requests that have ended.",
            ("model", "key", "kind"),
            (((*who, kind), count) for who, counts in tokens for kind, count in counts.items()),
        )


def _counter(
    name: str, description: str, names: Sequence[str], rows: Iterable[tuple[_Labels, float]]
) -> Metric:
    family = CounterMetricFamily(name, description, labels=names)
    for labels, [count] in _summed((labels, [count]) for labels, count in rows).items():
        family.add_metric(labels, count)
    return family


def _histogram(
    name: str, description: str, names: Sequence[str], rows: Iterable[tuple[_Labels, _Histogram]]
) -> Metric:
    family = HistogramMetricFamily(name, description, labels=names)
    bounds = [*map(str, _BOUNDS_S), "+Inf"]
    for labels, (*counts, sum_ms) in _summed(rows).items():
        family.add_metric(labels, [*zip(bounds, counts, strict=True)], sum_ms / 1000)
    return family


def _summed(rows: Iterable[tuple[_Labels, list[float]]]) -> Mapping[tuple[str, ...], list[float]]:
    groups = defaultdict(list)
    for labels, values in rows:
        groups[tuple(map(str, labels))].append(values)
    return {labels: [*map(sum, zip(*group, strict=True))] for labels, group in groups.items()}
