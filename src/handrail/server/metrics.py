"""One server's metrics, in Prometheus' text format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response

from handrail.core.access import current_caller
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import Catalog, ModelKind
from handrail.core.repository import Repository
from handrail.protocols.http import Request
from handrail.server.model_metrics import ModelMetrics
from handrail.server.request_metrics import RequestCounts
from handrail.server.triton_metrics import render_triton_metrics

_TEXT_FORMAT = "text/plain; version=0.0.4"


class Metrics:
    def __init__(self, catalog: Catalog, repository: Repository | None) -> None:
        self._repository = repository
        self._registry = CollectorRegistry()
        self.requests = RequestCounts()
        for collector in (self.requests, ModelMetrics(catalog), _GenerateCalls(catalog)):
            self._registry.register(collector)
        # Inference Endpoints' own two, which have no labels there and so are summed over the models here.
        running = Gauge("inf_batch_current_size", "Requests that workers hold.", registry=self._registry)
        running.set_function(lambda: sum(model.activity.running for model in catalog))
        waiting = Gauge("inf_queue_size", "Requests waiting for a worker.", registry=self._registry)
        waiting.set_function(lambda: sum(model.activity.waiting for model in catalog))
        self._returned_errors = Counter(
            "handrail_returned_errors",
            "Errors that a handler returned as ordinary values.",
            ["model"],
            registry=self._registry,
        )
        for model in catalog:
            if model.info.kind is ModelKind.HANDLER:
                self._returned_errors.labels(model.info.name)  # from zero, so that a rate sees the first

    def count_returned_error(self, model_name: str) -> None:
        self._returned_errors.labels(model_name).inc()

    async def report(self, request: Request) -> Response:
        if current_caller.get().models is not None:  # a model's own metrics can have any name and labels
            message = "The metrics cover every model, and this API key is limited to some."
            raise HandrailError(message, ErrorCode.FORBIDDEN)
        triton = b"" if self._repository is None else render_triton_metrics(self._repository)
        return Response(generate_latest(self._registry) + triton, media_type=_TEXT_FORMAT)


class _GenerateCalls(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def collect(self) -> Iterator[CounterMetricFamily]:
        totals: dict[tuple[str, str], int] = {}  # over the versions of each model
        for model in self._catalog:
            for ran_on, count in model.activity.generate_calls.items():
                key = (model.info.name, ran_on)
                totals[key] = totals.get(key, 0) + count
        description = "Calls to generate() or an encoder under --accelerate, by what ran them."
        family = CounterMetricFamily("handrail_generate_calls", description, labels=["model", "ran_on"])
        for key, count in totals.items():
            family.add_metric(key, count)
        yield family
