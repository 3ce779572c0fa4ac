"""One server's metrics, in Prometheus' text format."""

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from handrail.core.model import Catalog, ModelKind

_TEXT_FORMAT = "text/plain; version=0.0.4"


class Metrics:
    def __init__(self, catalog: Catalog) -> None:
        self._registry = CollectorRegistry()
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
        return Response(generate_latest(self._registry), media_type=_TEXT_FORMAT)
