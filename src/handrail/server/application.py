"""Every route, as one ASGI application."""

from dataclasses import dataclass

from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from handrail.core.limits import DEFAULT_LIMITS, RequestLimits
from handrail.core.model import Catalog
from handrail.core.repository import Repository
from handrail.core.version import __version__
from handrail.protocols.hf.routes import hf_routes
from handrail.protocols.hf.status import status_routes
from handrail.protocols.kserve.routes import kserve_routes
from handrail.protocols.openai.routes import openai_routes
from handrail.server.bodies import LimitBodies
from handrail.server.metrics import Metrics
from handrail.server.playground.routes import playground_routes
from handrail.server.routing import Router


@dataclass(frozen=True, slots=True)
class Application:
    """Whatever serves it is to cancel a request's task when its client goes."""

    everything: ASGIApp
    metrics_only: ASGIApp  # the same /metrics and nothing else, for a port of its own
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.everything(scope, receive, send)


def build_application(
    catalog: Catalog,
    repository: Repository | None = None,
    *,
    limits: RequestLimits = DEFAULT_LIMITS,
    header_pattern: str | None = None,
    allows_metrics: bool = True,
) -> Application:
    """Without a repository there is nothing under /v2."""
    metrics = Metrics(catalog, repository)
    metrics_routes = [Route("/metrics", metrics.report)] if allows_metrics else []
    routes = [
        *(kserve_routes(repository, header_pattern) if repository is not None else []),
        *hf_routes(catalog, metrics.count_returned_error),
        *openai_routes(catalog),
        *status_routes(catalog, __version__),
        *metrics_routes,
        *playground_routes(catalog, limits),
    ]
    return Application(LimitBodies(Router(routes), limits), Router(metrics_routes), metrics)
