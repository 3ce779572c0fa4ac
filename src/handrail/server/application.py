"""Every route, with what they share."""

from dataclasses import dataclass

from handrail.core.capacity import Capacity
from handrail.core.limits import DEFAULT_LIMITS, RequestLimits
from handrail.core.manager import ModelControl
from handrail.core.model import Catalog
from handrail.core.repository import Repository
from handrail.core.version import __version__
from handrail.protocols.admin import admin_routes
from handrail.protocols.anthropic.routes import anthropic_routes
from handrail.protocols.cohere.rerank import rerank_routes
from handrail.protocols.hf.routes import hf_routes
from handrail.protocols.hf.status import status_routes
from handrail.protocols.http import Route, deferred
from handrail.protocols.kserve.regions import SharedRegions
from handrail.protocols.kserve.routes import kserve_routes
from handrail.protocols.openai.routes import openai_routes
from handrail.server.caller_views import CallerCatalog, CallerRepository
from handrail.server.exchange import HttpService
from handrail.server.gate import Gate
from handrail.server.keys import Keys
from handrail.server.metrics import Metrics
from handrail.server.openapi import openapi_route
from handrail.server.playground.routes import playground_routes
from handrail.server.reporter import RequestReporter, RequestTracer
from handrail.server.routing import Router
from handrail.settings.options import AccessOptions


@dataclass(frozen=True, slots=True)
class Application:
    everything: HttpService
    metrics_only: HttpService  # the same /metrics and nothing else, for a port of its own
    reporter: RequestReporter
    capacity: Capacity
    regions: SharedRegions


def build_application(
    catalog: Catalog,
    repository: Repository | None = None,
    *,
    control: ModelControl | None = None,
    limits: RequestLimits = DEFAULT_LIMITS,
    header_pattern: str | None = None,
    allows_metrics: bool = True,
    allows_shared_memory: bool = False,
    access: AccessOptions | None = None,
    keys: Keys | None = None,
    logs_requests: bool = False,
    tracer: RequestTracer | None = None,
) -> Application:
    """Without a repository there is nothing under /v2. Without `access`, no request is checked or counted.

    `keys` are those of `access`, if another port shares them.
    """
    metrics = Metrics(catalog, repository)
    # No route gets the whole catalog or repository, so none can show a key more than it may use.
    catalog = CallerCatalog(catalog)
    repository = None if repository is None else CallerRepository(repository)
    metrics_routes = [Route("/metrics", deferred(metrics.report))] if allows_metrics else []
    capacity = Capacity(limits.max_body_bytes)
    regions = SharedRegions(allows_shared_memory, limits.max_body_bytes)
    routes = [
        *([] if repository is None else kserve_routes(repository, header_pattern, regions, capacity.bodies)),
        *hf_routes(catalog, metrics.count_returned_error),
        *openai_routes(catalog),
        *anthropic_routes(catalog),
        *rerank_routes(catalog),
        *status_routes(catalog, __version__),
        *admin_routes(catalog, control),
        *metrics_routes,
        *playground_routes(catalog, repository, limits),
    ]
    routes.append(openapi_route(routes.copy()))
    reporter = RequestReporter(metrics.requests, logs_requests, tracer)
    gate = Gate(access, keys or Keys(access), reporter) if access else None
    services = (HttpService(Router(some), limits, capacity.bodies, gate) for some in (routes, metrics_routes))
    return Application(next(services), next(services), reporter, capacity, regions)
