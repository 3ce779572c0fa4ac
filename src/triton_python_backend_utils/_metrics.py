"""A model's own metrics. The server keeps their values; with no server, each family keeps its own."""

import math
import threading
import weakref
from collections.abc import Iterable, Mapping

from handrail.core.custom_metrics import CustomMetrics, check_family
from handrail.core.errors import HandrailError
from handrail.core.events import Reading
from handrail.core.runtime import Front
from handrail.core.upstream import ChangeSeries, DeclareFamily, MetricKind, Series
from triton_python_backend_utils import _host
from triton_python_backend_utils._errors import TritonModelException
from triton_python_backend_utils._host import Stage, front_for, wait_for_answer


class _LocalValues:
    def __init__(self) -> None:
        self._metrics = CustomMetrics()
        self._lock = threading.Lock()

    def read(self, series: Series) -> float:
        try:
            with self._lock:
                return self._metrics.declare(series).value
        except HandrailError as error:
            raise TritonModelException(error.message) from None

    def change(self, change: ChangeSeries) -> None:
        with self._lock:
            self._metrics.change(change)


class _ServerValues:
    def __init__(self, family: DeclareFamily) -> None:
        wait_for_answer(self._front(), family)

    def read(self, series: Series) -> float:
        reading = wait_for_answer(self._front(), series)
        assert isinstance(reading, Reading)
        return reading.value

    def change(self, change: ChangeSeries) -> None:
        self._front().tell(change)

    def _front(self) -> Front:
        return front_for("A metric", Stage.LOADING, Stage.SERVING, Stage.FINALIZING)


class Metric:
    def __init__(self, family: "MetricFamily", series: Series) -> None:
        self._family = weakref.ref(family)
        self._series = series

    def increment(self, value: float) -> None:
        values, amount = self._values("increment", MetricKind.COUNTER, MetricKind.GAUGE), float(value)
        if self._series.kind is MetricKind.COUNTER and not amount >= 0:
            raise TritonModelException(f"The counter '{self._series.family}' cannot grow by {amount}.")
        values.change(ChangeSeries(self._series, amount))

    def set(self, value: float) -> None:
        self._values("set", MetricKind.GAUGE).change(ChangeSeries(self._series, float(value), replaces=True))

    def observe(self, value: float) -> None:
        self._values("observe", MetricKind.HISTOGRAM).change(ChangeSeries(self._series, float(value)))

    def value(self) -> float:
        return self._values("value", MetricKind.COUNTER, MetricKind.GAUGE).read(self._series)

    def _values(self, method: str, *kinds: MetricKind) -> _LocalValues | _ServerValues:
        name, kind = self._series.family, self._series.kind
        if (family := self._family()) is None:
            raise TritonModelException(
                "Invalid metric operation as the corresponding 'MetricFamily' has been deleted. "
                f"Keep a reference to that of '{name}'."
            )
        if kind not in kinds:
            raise TritonModelException(f"The metric '{name}' is a {kind.value}, which has no {method}().")
        return family._values


class MetricFamily:
    COUNTER = MetricKind.COUNTER
    GAUGE = MetricKind.GAUGE
    HISTOGRAM = MetricKind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        if not (isinstance(name, str) and isinstance(description, str) and isinstance(kind, MetricKind)):
            raise TypeError("MetricFamily takes a name, a description, and COUNTER, GAUGE or HISTOGRAM.")
        try:
            check_family(name, description)
        except HandrailError as error:
            raise TritonModelException(error.message) from None
        self._name, self._description, self._kind = name, description, kind
        # The process that completes the config imports the model too, and must count nothing.
        is_served = _host.current is not None and _host.current.stage is not Stage.COMPLETING_CONFIG
        self._values = _ServerValues(DeclareFamily(name, description, kind)) if is_served else _LocalValues()

    def Metric(  # noqa: N802
        self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> Metric:
        labels = dict(labels or {})
        if not all(isinstance(text, str) for label in labels.items() for text in label):
            raise TritonModelException(f"The labels of the metric '{self._name}' must map a str to a str.")
        if (buckets is not None) != (self._kind is MetricKind.HISTOGRAM):
            rule = "needs" if buckets is None else "takes no"
            raise TritonModelException(f"The {self._kind.value} '{self._name}' {rule} buckets.")
        bounds = () if buckets is None else tuple(map(float, buckets))
        if bounds[-1:] == (math.inf,):  # every histogram has this one
            bounds = bounds[:-1]
        series = Series(self._name, self._description, self._kind, labels, bounds)
        self._values.read(series)  # declares it
        return Metric(self, series)
