"""What applies to every request of an HTTP port: admission, CORS, and its report when it has ended."""

import re
from urllib.parse import quote

from starlette.responses import Response

from handrail.core.access import KEYLESS, Caller
from handrail.protocols.anthropic.errors import error_document
from handrail.protocols.http import HeaderList, Request, Route, json_response
from handrail.server.admission import Origins, is_from_browser, is_open, preflight_headers
from handrail.server.keys import Keys
from handrail.server.playground.routes import PLAYGROUND_PATHS
from handrail.server.records import UNMATCHED, EndedRequest
from handrail.server.reporter import RequestReporter
from handrail.server.request_metrics import HTTP
from handrail.settings.options import AccessOptions
from handrail.timing.record import RequestRecord

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"})
_MAX_LOGGED_CHARACTERS = 200
_ANTHROPIC_PATH = re.compile(r"(/models/[^/]+)?/v1/messages\b")
_OPENAI_PATH = re.compile(r"(/models/[^/]+)?/v1/")
_OPENAI_CODES = {401: "invalid_api_key", 403: "forbidden"}


class Gate:
    def __init__(self, access: AccessOptions, keys: Keys, reporter: RequestReporter) -> None:
        self._keys = keys
        self._origins = Origins(access)
        self._has_cors = bool(access.cors_origins)
        self._reporter = reporter

    def admit(self, request: Request, added: HeaderList) -> Response | Caller:
        """Who made the request, or a response in its route's place. CORS headers go into `added`."""
        method, headers, keys = request.method, request.headers, self._keys
        if self._has_cors:
            added += self._origins.cors_headers(headers)
        if not (keys.are_required or is_from_browser(request)):
            return KEYLESS
        if method == "OPTIONS" and self._origins.allows(headers):
            return Response(status_code=204, headers=preflight_headers(headers))
        if keys.are_required:
            objection, caller = keys.admit(headers.pop(b"authorization", b""), headers.pop(b"x-api-key", b""))
            request.header_list = [header for header in request.header_list if not keys.is_secret(*header)]
        else:
            objection, caller = self._origins.objection(method, headers), KEYLESS
        if objection is None or is_open(method, request.path):
            return caller
        refusal = _error(request.path, objection, 401 if keys.are_required else 403)
        if keys.are_required:
            refusal.headers["www-authenticate"] = "Bearer"
        return refusal

    def report(
        self,
        request: Request,
        request_id: bytes,
        route: Route | None,
        status: int,
        record: RequestRecord,
        is_abandoned: bool,
    ) -> None:
        method = request.method if request.method in _METHODS else "other"
        label, reporter = route.path if route else UNMATCHED, self._reporter
        if label in PLAYGROUND_PATHS and status < 400:
            return  # an open tab polls every second, which would fill the log and pass for traffic
        reporter.counts.count(HTTP, (method, label, status), record)
        if not (status >= 400 or reporter.logs_requests or reporter.tracer):
            return
        is_probe = is_open(method, request.path)
        if reporter.logs_requests or not is_probe:
            path = quote(request.path[:_MAX_LOGGED_CHARACTERS], errors="replace")
            ended = EndedRequest(
                request_id,
                method,
                label,
                path,
                status,
                request.client,
                request.header_list,
                record,
                is_abandoned,
            )
            reporter.report(ended, is_probe=is_probe or label == "/metrics")


def _error(path: str, message: str, status: int) -> Response:
    """Anthropic's and OpenAI's clients each read an object. All the others read a string."""
    if _ANTHROPIC_PATH.match(path):
        return json_response(error_document(message, status), status)
    if not _OPENAI_PATH.match(path):
        return json_response({"error": message}, status)
    error = {
        "message": message,
        "type": "invalid_request_error",
        "param": None,
        "code": _OPENAI_CODES[status],
    }
    return json_response({"error": error}, status)
