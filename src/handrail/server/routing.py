"""Finds a request's endpoint and calls it. Starlette's own application does so through five layers."""

from collections.abc import Sequence
from functools import lru_cache

from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from handrail.core.eager import become_task
from handrail.protocols.http import error_response

_LONGEST_REMEMBERED_PATH = 256


class Router:
    """The first route that matches is taken. It is left in the scope, for the layers outside to read."""

    def __init__(self, routes: Sequence[Route]) -> None:
        self._routes = routes
        self._recall = lru_cache(maxsize=1024)(self._match)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope["method"], scope["path"]
        route, parameters = (self._recall if len(path) <= _LONGEST_REMEMBERED_PATH else self._match)(
            method, path
        )
        if route:
            scope["route"], scope["path_params"] = route, parameters
            await become_task()
            response = await route.endpoint(Request(scope, receive))
        elif allowed := ", ".join(sorted(self._allowed_methods(path))):
            response = error_response(f"Method Not Allowed: {method} {path}", 405)
            response.headers["allow"] = allowed
        else:
            response = error_response(f"Not Found: {method} {path}", 404)
        await response(scope, receive, send)

    def _match(self, method: str, path: str) -> tuple[Route | None, dict[str, str]]:
        for route in self._routes:
            if method in (route.methods or ()) and (found := route.path_regex.match(path)):
                return route, found.groupdict()
        return None, {}

    def _allowed_methods(self, path: str) -> set[str]:
        return {one for route in self._routes if route.path_regex.match(path) for one in route.methods or ()}
