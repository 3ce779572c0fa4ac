"""Every route, as one ASGI application."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from handrail import __version__
from handrail.core.limits import MAX_BODY_BYTES
from handrail.core.model import Catalog
from handrail.protocols.hf.routes import hf_routes
from handrail.protocols.hf.status import status_routes
from handrail.protocols.http import error_response
from handrail.protocols.kserve.routes import kserve_routes
from handrail.protocols.openai.routes import openai_routes
from handrail.server.metrics import Metrics
from handrail.server.middleware import CancelOnHangUp, LimitBody


def build_application(catalog: Catalog) -> ASGIApp:
    metrics = Metrics(catalog)
    routes = [
        *hf_routes(catalog, metrics.count_returned_error),
        *kserve_routes(catalog),
        *openai_routes(catalog),
        *status_routes(catalog, __version__),
        Route("/metrics", metrics.report),
    ]
    application = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    application.router.redirect_slashes = False
    return CancelOnHangUp(LimitBody(application, MAX_BODY_BYTES))


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = error_response(f"{error.detail}: {request.method} {request.scope['path']}", error.status_code)
    response.headers.update(error.headers or {})
    return response
