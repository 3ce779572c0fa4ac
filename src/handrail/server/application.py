"""Every route, as one ASGI application."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from handrail.core.limits import MAX_BODY_BYTES
from handrail.core.model import Catalog, ModelState
from handrail.protocols.hf.routes import hf_routes
from handrail.protocols.http import error_response
from handrail.protocols.kserve.routes import kserve_routes
from handrail.protocols.openai.routes import openai_routes
from handrail.server.middleware import CancelOnHangUp, LimitBody


def build_application(catalog: Catalog) -> ASGIApp:
    async def health(request: Request) -> Response:
        if catalog.ready:
            return Response("Ok", media_type="text/plain")
        waiting = (model for model in catalog if model.state is not ModelState.READY)
        states = ", ".join(f"'{model.info.name}' is {model.state.value}" for model in waiting)
        return error_response(f"Not ready: {states}.", 503)

    routes = [
        *hf_routes(catalog),
        *kserve_routes(catalog),
        *openai_routes(catalog),
        Route("/health", health),
        Route("/", health),
    ]
    application = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    application.router.redirect_slashes = False
    return CancelOnHangUp(LimitBody(application, MAX_BODY_BYTES))


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = error_response(f"{error.detail}: {request.method} {request.scope['path']}", error.status_code)
    response.headers.update(error.headers or {})
    return response
