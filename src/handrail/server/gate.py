"""What applies to every request of an HTTP port: admission, CORS, counts and its line in the log."""

import re
from urllib.parse import quote

from starlette.responses import Response

from handrail.core.access import NO_KEY_SCOPE
from handrail.logs.lines import logged_as
from handrail.protocols.http import HeaderList, Request, Route, json_response
from handrail.server.admission import Keys, Origins, is_from_browser, is_open, preflight_headers
from handrail.server.playground.routes import PLAYGROUND_PATHS
from handrail.server.records import UNMATCHED, RequestCounts, log_request
from handrail.settings.options import AccessOptions

_METHODS = frozenset({"GET", "HEAD", "POST", "OPTIONS"})
_MAX_LOGGED_CHARACTERS = 200
_OPENAI_PATH = re.compile(r"(/models/[^/]+)?/v1/")
_OPENAI_CODES = {401: "invalid_api_key", 403: "forbidden"}


class Gate:
    def __init__(self, access: AccessOptions, counts: RequestCounts, *, logs_requests: bool = False) -> None:
        self._keys = Keys(access) if access.api_keys else None
        self._origins = Origins(access)
        self._has_cors = bool(access.cors_origins)
        self._counts = counts
        self._logs_requests = logs_requests

    def admit(self, request: Request, added: HeaderList) -> Response | str | None:
        """The request's `cache_scope`, or a response in its route's place. CORS headers go into `added`."""
        method, headers = request.method, request.headers
        if self._has_cors:
            added += self._origins.cors_headers(headers)
        if not (self._keys or is_from_browser(request)):
            return NO_KEY_SCOPE
        if method == "OPTIONS" and self._origins.allows(headers):
            return Response(status_code=204, headers=preflight_headers(headers))
        if self._keys:
            # The key is taken out, or header forwarding could hand it to a model.
            objection, scope = self._keys.admit(headers.pop(b"authorization", b""))
            request.header_list = [header for header in request.header_list if header[0] != b"authorization"]
        else:
            objection, scope = self._origins.objection(method, headers), NO_KEY_SCOPE
        if objection is None or is_open(method, request.path):
            return scope
        refusal = _error(request.path, objection, 401 if self._keys else 403)
        if self._keys:
            refusal.headers["www-authenticate"] = "Bearer"
        return refusal

    def record(
        self, request: Request, request_id: bytes, route: Route | None, status: int, seconds: float
    ) -> None:
        method = request.method if request.method in _METHODS else "other"
        label = route.path if route else UNMATCHED
        if label in PLAYGROUND_PATHS and status < 400:
            return  # an open tab polls every second, which would fill the log and pass for traffic
        self._counts.count((method, label, status), seconds)
        if self._logs_requests or (status >= 400 and not is_open(method, request.path)):
            path = quote(request.path[:_MAX_LOGGED_CHARACTERS], errors="replace")
            with logged_as(request_id):
                log_request(method, path, status, seconds, request.client)


def _error(path: str, message: str, status: int) -> Response:
    """OpenAI's clients read an object. All the others read a string."""
    if not _OPENAI_PATH.match(path):
        return json_response({"error": message}, status)
    error = {
        "message": message,
        "type": "invalid_request_error",
        "param": None,
        "code": _OPENAI_CODES[status],
    }
    return json_response({"error": error}, status)
