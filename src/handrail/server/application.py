"""Every route, as one ASGI application."""

from collections.abc import Sequence
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from handrail import __version__
from handrail.core.limits import MAX_BODY_BYTES
from handrail.core.model import Catalog
from handrail.core.repository import Repository
from handrail.protocols.hf.routes import hf_routes
from handrail.protocols.hf.status import status_routes
from handrail.protocols.http import error_response
from handrail.protocols.kserve.routes import kserve_routes
from handrail.protocols.openai.routes import openai_routes
from handrail.server.metrics import Metrics
from handrail.server.middleware import CancelOnHangUp, LimitBody


@dataclass(frozen=True, slots=True)
class Application:
    everything: ASGIApp
    metrics_only: ASGIApp  # the same /metrics and nothing else, for a port of its own

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.everything(scope, receive, send)


def build_application(
    catalog: Catalog,
    repository: Repository | None = None,
    *,
    max_body_bytes: int = MAX_BODY_BYTES,
    header_pattern: str | None = None,
    allows_metrics: bool = True,
) -> Application:
    """Without a repository there is nothing under /v2."""
    metrics = Metrics(catalog, repository)
    metrics_routes = [Route("/metrics", metrics.report)] if allows_metrics else []
    kserve = _router(
        kserve_routes(repository, max_body_bytes, header_pattern) if repository is not None else []
    )
    others = _router(
        [
            *hf_routes(catalog, metrics.count_returned_error),
            *openai_routes(catalog),
            *status_routes(catalog, __version__),
            *metrics_routes,
        ]
    )

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """A router tries its patterns in turn, so in one list either half would pay for the other's."""
        await (kserve if scope["path"].startswith("/v2") else others)(scope, receive, send)

    return Application(CancelOnHangUp(LimitBody(dispatch, max_body_bytes)), _router(metrics_routes))


def _router(routes: Sequence[Route]) -> ASGIApp:
    application = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    application.router.redirect_slashes = False
    return application


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = error_response(f"{error.detail}: {request.method} {request.scope['path']}", error.status_code)
    response.headers.update(error.headers or {})
    return response
