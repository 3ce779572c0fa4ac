"""The requests that have ended: their counts and times by route, and by model and key."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from handrail.core.phases import Phase, TokenCounts
from handrail.server.records import Status, is_failure
from handrail.timing.record import RequestRecord

HTTP, GRPC = "http", "grpc"
STREAMED = "streamed"  # a request inside a gRPC stream, which is no call of its own

_ROUTE_LABELS = {HTTP: ("method", "route", "status"), GRPC: ("method", "status")}
_BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
_BOUNDS_NS = tuple(round(bound * 1e9) for bound in _BOUNDS_S)

_Labels = tuple[Status, ...]
_Histogram = list[int]  # each bucket's own count, and then the sum in nanoseconds


def _new_histogram() -> _Histogram:
    return [0] * (len(_BOUNDS_NS) + 2)


@dataclass(slots=True)
class _RequestSeries:
    total: _Histogram = field(default_factory=_new_histogram)
    phases: dict[Phase, _Histogram] = field(default_factory=lambda: defaultdict(_new_histogram))
    tokens: TokenCounts | None = None


class RequestCounts(Collector):
    """Plain numbers, as prometheus-client's own take a lock for each change. Only the loop touches them.

    One table has every label, and is summed at a scrape, so that a request costs one look-up.
    """

    def __init__(self) -> None:
        self._series: dict[tuple[str, _Labels, str, str], _RequestSeries] = defaultdict(_RequestSeries)

    def count(self, protocol: str, labels: _Labels, record: RequestRecord) -> None:
        """The status is the last label. The caller keeps each to a fixed set of values."""
        series = self._series[protocol, labels, record.model, record.key]
        histogram = series.total
        histogram[bisect_left(_BOUNDS_NS, record.total_ns)] += 1
        histogram[-1] += record.total_ns
        for phase, spent_ns in record.spent_ns.items():
            histogram = series.phases[phase]
            histogram[bisect_left(_BOUNDS_NS, spent_ns)] += 1
            histogram[-1] += spent_ns
        if record.tokens:
            series.tokens = record.tokens + (series.tokens or TokenCounts())

    def collect(self) -> Iterator[Metric]:
        for protocol in _ROUTE_LABELS:
            yield from self._by_route(protocol)
        yield from self._by_model()

    def _by_route(self, protocol: str) -> Iterator[Metric]:
        prefix, names = f"handrail_{protocol}", _ROUTE_LABELS[protocol]
        totals = [(key[1], series.total) for key, series in self._series.items() if key[0] == protocol]
        counts = [(labels, sum(total[:-1])) for labels, total in totals]
        errors = [(labels, count) for labels, count in counts if is_failure(labels[-1])]
        yield _counter(f"{prefix}_requests", "Requests that have ended.", names, counts)
        yield _counter(f"{prefix}_errors", "Requests that ended in an error.", names, errors)
        description = "Time from arrival to the answer's end."
        yield _histogram(f"{prefix}_request_duration_seconds", description, names, totals)

    def _by_model(self) -> Iterator[Metric]:
        rows = [(key[2:], key[1][-1], series) for key, series in self._series.items() if key[2]]
        yield _counter(
            "handrail_model_requests",
            "Requests to a model that have ended.",
            ("model", "key", "status"),
            (((*who, status), sum(series.total[:-1])) for who, status, series in rows),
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
            (((*who, phase.value), one) for who, _, series in rows for phase, one in series.phases.items()),
        )
        tokens = [(who, asdict(series.tokens)) for who, _, series in rows if series.tokens]
        yield _counter(
            "handrail_model_request_tokens",
            "Tokens of the requests that have ended.",
            ("model", "key", "kind"),
            (((*who, kind), count) for who, counts in tokens for kind, count in counts.items()),
        )


def _counter(
    name: str, description: str, names: Sequence[str], rows: Iterable[tuple[_Labels, int]]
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
    for labels, (*counts, sum_ns) in _summed(rows).items():
        family.add_metric(labels, [*zip(bounds, accumulate(counts), strict=True)], sum_ns / 1e9)
    return family


def _summed(rows: Iterable[tuple[_Labels, list[int]]]) -> Mapping[tuple[str, ...], list[int]]:
    groups = defaultdict(list)
    for labels, values in rows:
        groups[tuple(map(str, labels))].append(values)
    return {labels: [*map(sum, zip(*group, strict=True))] for labels, group in groups.items()}
