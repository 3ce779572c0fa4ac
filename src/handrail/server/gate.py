"""The outermost layer of an HTTP port: admission, CORS, request ids, counts and the request's log line.

Every request pays for this, so the common path makes no task, Request or coroutine of its own.
"""

import logging
import re
from collections.abc import Awaitable
from time import perf_counter
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handrail.core.access import cache_scope
from handrail.core.errors import internal_error
from handrail.logs.lines import open_request
from handrail.protocols.http import json_response
from handrail.server.admission import Headers, Keys, Origins, is_from_browser, is_open, preflight_headers
from handrail.server.playground.routes import PLAYGROUND_PATHS
from handrail.server.records import UNMATCHED, RequestCounts, choose_request_id, log_request
from handrail.settings.options import AccessOptions

_CLIENT_LEFT = 499  # as nginx records it
_METHODS = frozenset({"GET", "HEAD", "POST", "OPTIONS"})
_MAX_LOGGED_CHARACTERS = 200
_OPENAI_PATH = re.compile(r"(/models/[^/]+)?/v1/")
_OPENAI_CODES = {401: "invalid_api_key", 403: "forbidden", 500: "internal"}


class Gate:
    def __init__(
        self, app: ASGIApp, access: AccessOptions, counts: RequestCounts, *, logs_requests: bool = False
    ) -> None:
        self._app = app
        self._keys = Keys(access) if access.api_keys else None
        self._origins = Origins(access)
        self._has_cors = bool(access.cors_origins)
        self._counts = counts
        self._logs_requests = logs_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # a WebSocket is left unaccepted, or it would pass without a key
            return await self._app(scope, receive, send) if scope["type"] == "lifespan" else None
        began_s, status = perf_counter(), 0
        headers = dict(scope["headers"])
        request_ids = [choose_request_id(headers.get(b"x-request-id"))]
        open_request.set(request_ids)
        added = [(b"x-request-id", request_ids[0])]
        if self._has_cors:
            added += self._origins.cors_headers(headers)

        def send_with_headers(message: Message) -> Awaitable[None]:
            nonlocal status
            if status:
                return send(message)
            status = message["status"]
            return send({**message, "headers": [*message.get("headers", ()), *added]})

        try:
            app = self._admit(scope, headers) if self._keys or is_from_browser(scope, headers) else self._app
            await app(scope, receive, send_with_headers)
        except Exception:
            logging.getLogger("handrail").exception("A request failed inside Handrail.")
            if not status:
                await _error(scope, internal_error().message, 500)(scope, receive, send_with_headers)
            status = 500
        finally:
            self._record(scope, status or _CLIENT_LEFT, perf_counter() - began_s)
            request_ids.clear()

    def _admit(self, scope: Scope, headers: Headers) -> ASGIApp:
        """What is to answer: the application, or a response that reads nothing of the body."""
        method = scope["method"]
        if method == "OPTIONS" and self._origins.allows(headers):
            return Response(status_code=204, headers=preflight_headers(headers))
        if self._keys:
            admission = self._keys.admit(headers.get(b"authorization", b""))
            status, objection = 401, admission.objection
            cache_scope.set(admission.cache_scope)
            # Or header forwarding could hand the key to a model.
            scope["headers"] = [header for header in scope["headers"] if header[0] != b"authorization"]
        else:
            status, objection = 403, self._origins.objection(method, headers)
        if objection is None or is_open(method, scope["path"]):
            return self._app
        refusal = _error(scope, objection, status)
        if self._keys:
            refusal.headers["www-authenticate"] = "Bearer"
        return refusal

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        method, route = scope["method"], scope.get("route")
        labels = (method if method in _METHODS else "other", route.path if route else UNMATCHED, status)
        if labels[1] in PLAYGROUND_PATHS and status < 400:
            return  # an open tab polls every second, which would fill the log and pass for traffic
        self._counts.count(labels, seconds)
        if self._logs_requests or (status >= 400 and not is_open(method, scope["path"])):
            path = quote(scope["path"][:_MAX_LOGGED_CHARACTERS], errors="replace")
            log_request(labels[0], path, status, seconds, (scope.get("client") or ["unknown"])[0])


def _error(scope: Scope, message: str, status: int) -> Response:
    """OpenAI's clients read an object. All the others read a string."""
    if not _OPENAI_PATH.match(scope["path"]):
        return json_response({"error": message}, status)
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": kind, "param": None, "code": _OPENAI_CODES[status]}
    return json_response({"error": error}, status)
