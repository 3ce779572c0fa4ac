"""For gRPC what `gate` is for HTTP: keys, request ids, counts and the call's log line."""

import asyncio
import re
from collections.abc import Mapping
from itertools import chain
from time import monotonic

from httpunk import HTTPunkError

from handrail.core.access import KEYLESS, current_caller
from handrail.core.errors import cancelled_error, reportable
from handrail.logs.lines import open_request
from handrail.protocols.grpc.call import CALL_BYTES, GrpcCall
from handrail.protocols.grpc.service import GrpcMethod
from handrail.protocols.grpc.statuses import GrpcStatus, status_of
from handrail.server.keys import Admission, Keys
from handrail.server.records import UNMATCHED, RequestCounts, choose_request_id, log_request

_KEYLESS = Admission(None, KEYLESS)
_MAX_METADATA_BYTES = 2**14
_CONTENT_TYPE = re.compile(rb"application/grpc(\+proto)?(;.*)?")


class GrpcGate:
    def __init__(
        self,
        methods: Mapping[str | None, GrpcMethod],
        keys: Keys,
        counts: RequestCounts,
        *,
        logs_requests: bool,
    ) -> None:
        self._methods = methods
        self._keys = keys
        self._counts = counts
        self._logs_requests = logs_requests

    async def answer(self, call: GrpcCall) -> None:
        request = call.request
        request_id = choose_request_id(request.headers.get("x-request-id"))
        open_request.set(request_ids := [request_id])
        method, status = self._methods.get(request.path), GrpcStatus.UNIMPLEMENTED
        try:
            if request.method == "POST" and _CONTENT_TYPE.fullmatch(request.headers.get("content-type", b"")):
                status, details = await self._run(method, call)
                await call.finish(status, details, request_id)
            else:  # any other client would take gRPC's own refusal, a 200, for success
                await request.respond(415)
        except HTTPunkError:
            status = status or GrpcStatus.CANCELLED
        name, seconds = method.name if method else UNMATCHED, monotonic() - call.began_s
        self._counts.count((name, status.name), seconds)
        if self._logs_requests or status:
            log_request("gRPC", name, status.name, seconds, call.connection.client)
        request_ids.clear()

    async def _run(self, method: GrpcMethod | None, call: GrpcCall) -> tuple[GrpcStatus, str]:
        keys, headers = self._keys, call.request.headers
        if sum(map(len, chain(*headers.raw_items()))) > _MAX_METADATA_BYTES:
            return GrpcStatus.RESOURCE_EXHAUSTED, "The call's metadata is larger than the limit of 16 KiB."
        objection, caller = _KEYLESS
        if keys.are_required:
            objection, caller = keys.admit(headers.get("authorization", b""), headers.get("x-api-key", b""))
            call.is_secret = keys.is_secret
        if objection and not (method and method.is_probe):
            return GrpcStatus.UNAUTHENTICATED, objection
        if method is None:
            return GrpcStatus.UNIMPLEMENTED, "Handrail has no such method."
        current_caller.set(caller)
        try:
            call.take_room(CALL_BYTES)
            await method.answer(call)
            return GrpcStatus.OK, ""
        except (asyncio.CancelledError, Exception) as ended:
            if isinstance(ended, asyncio.CancelledError | HTTPunkError):
                error = call.interruption or cancelled_error()
            else:
                error = reportable(ended)
            ended.__traceback__ = None  # its frames hold the messages, in a cycle with itself
        return status_of(error), error.message
