"""The routes under /ui, and the counts of requests that leave them out."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from handrail.core.limits import RequestLimits
from handrail.core.model import Catalog
from handrail.protocols.http import json_response
from handrail.server.playground.files import redirect_to_page, send_asset, send_page
from handrail.server.playground.state import describe_server
from handrail.server.records import RequestCounts, Status

_PAGE, _FOLDER, _STATE, _FILE = _PATHS = ("/ui", "/ui/", "/ui/state", "/ui/{file}")


def playground_routes(catalog: Catalog, limits: RequestLimits) -> list[Route]:
    async def send_state(request: Request) -> Response:
        response = json_response(describe_server(catalog, limits))
        response.headers["cache-control"] = "no-store"
        return response

    return [
        Route(_PAGE, send_page),
        Route(_FOLDER, redirect_to_page),
        Route(_STATE, send_state),
        Route(_FILE, send_asset),
    ]


class CountsWithoutPlayground(RequestCounts):
    """An open tab polls every second, which would pass for traffic and drag the latency figures down."""

    def __init__(self, counts: RequestCounts) -> None:
        self._counts = counts

    def count(self, labels: tuple[Status, ...], seconds: float) -> None:
        if labels[1] not in _PATHS:  # the labels are method, route and status
            self._counts.count(labels, seconds)
