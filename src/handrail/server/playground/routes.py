"""The routes under /ui."""

from starlette.responses import Response

from handrail.core.limits import RequestLimits
from handrail.core.model import Catalog
from handrail.core.repository import Repository
from handrail.protocols.http import Request, Route, deferred, json_response
from handrail.server.playground.files import redirect_to_page, send_asset, send_page
from handrail.server.playground.state import describe_server

_PAGE, _FOLDER, _STATE, _FILE = "/ui", "/ui/", "/ui/state", "/ui/{file}"
PLAYGROUND_PATHS = frozenset({_PAGE, _FOLDER, _STATE, _FILE})


def playground_routes(catalog: Catalog, repository: Repository | None, limits: RequestLimits) -> list[Route]:
    async def send_state(request: Request) -> Response:
        response = json_response(describe_server(catalog, repository, limits))
        response.headers["cache-control"] = "no-store"
        return response

    return [
        Route(_PAGE, deferred(send_page)),
        Route(_FOLDER, deferred(redirect_to_page)),
        Route(_STATE, deferred(send_state)),
        Route(_FILE, deferred(send_asset)),
    ]
