"""Finds a request's route. Starlette's own router does so through five layers."""

from collections.abc import Sequence
from functools import lru_cache

from starlette.responses import Response
from starlette.routing import compile_path

from handrail.protocols.http import Route, error_response

_LONGEST_REMEMBERED_PATH = 256

_Match = tuple[Route | None, dict[str, str]]  # with the path's parameters


class Router:
    """The first route that matches is taken. One for GET also takes HEAD."""

    def __init__(self, routes: Sequence[Route]) -> None:
        self._routes = [
            (compile_path(route.path)[0], {*route.methods, *["HEAD"] * ("GET" in route.methods)}, route)
            for route in routes
        ]
        self._recall = lru_cache(maxsize=1024)(self._match)

    def find(self, method: str, path: str) -> _Match:
        return (self._recall if len(path) <= _LONGEST_REMEMBERED_PATH else self._match)(method, path)

    def refuse(self, method: str, path: str) -> Response:
        """For a request that has no route."""
        allowed = {one for pattern, methods, _ in self._routes if pattern.match(path) for one in methods}
        if not allowed:
            return error_response(f"Not Found: {method} {path}", 404)
        response = error_response(f"Method Not Allowed: {method} {path}", 405)
        response.headers["allow"] = ", ".join(sorted(allowed))
        return response

    def _match(self, method: str, path: str) -> _Match:
        for pattern, methods, route in self._routes:
            if method in methods and (found := pattern.match(path)):
                return route, found.groupdict()
        return None, {}
