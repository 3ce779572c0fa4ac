"""For gRPC what `gate` is for HTTP: keys, request ids, and the call's report."""

import asyncio
import re
from collections.abc import Mapping
from functools import partial
from itertools import chain

from httpunk import HTTPunkError

from handrail.core.access import KEYLESS, current_caller
from handrail.core.errors import ErrorCode, HandrailError, cancelled_error, reportable
from handrail.logs.lines import open_request
from handrail.protocols.grpc.call import CALL_BYTES, GrpcCall
from handrail.protocols.grpc.service import GrpcMethod
from handrail.protocols.grpc.statuses import GrpcStatus, status_of
from handrail.server.keys import Admission, Keys
from handrail.server.records import GRPC_METHOD, UNMATCHED, EndedRequest, choose_request_id, server_timing
from handrail.server.reporter import RequestReporter
from handrail.server.request_metrics import GRPC, STREAMED
from handrail.timing.record import RequestRecord, current_record

_KEYLESS = Admission(None, KEYLESS)
_MAX_METADATA_BYTES = 2**14
_CONTENT_TYPE = re.compile(rb"application/grpc(\+proto)?(;.*)?")


class GrpcGate:
    def __init__(
        self, methods: Mapping[str | None, GrpcMethod], keys: Keys, reporter: RequestReporter
    ) -> None:
        self._methods = methods
        self._keys = keys
        self._reporter = reporter

    async def answer(self, call: GrpcCall) -> None:
        request, record = call.request, RequestRecord()
        request_id = choose_request_id(request.headers.get("x-request-id"))
        open_request.set(request_ids := [request_id])
        method, status = self._methods.get(request.path), GrpcStatus.UNIMPLEMENTED
        call.report_request = partial(self._report, STREAMED, method, call, request_id)
        try:
            if request.method == "POST" and _CONTENT_TYPE.fullmatch(request.headers.get("content-type", b"")):
                status, details = await self._run(method, call, record)
                record.measure()
                await call.finish(status, details, request_id, server_timing(record) if record.model else b"")
            else:  # any other client would take gRPC's own refusal, a 200, for success
                await request.respond(415)
        except HTTPunkError:
            status = status or GrpcStatus.CANCELLED
        if not record.times_ms:
            record.measure()
        self._report(GRPC, method, call, request_id, record, status)
        request_ids.clear()

    def _report(
        self,
        protocol: str,
        method: GrpcMethod | None,
        call: GrpcCall,
        request_id: bytes,
        record: RequestRecord,
        status: GrpcStatus,
    ) -> None:
        name, reporter = method.name if method else UNMATCHED, self._reporter
        reporter.counts.count(protocol, (name, status.name), record)
        if status or reporter.logs_requests or reporter.tracer:
            request, client = call.request, call.connection.client
            route = str(request.path).removeprefix("/") if method else UNMATCHED
            headers = request.headers.raw_items()
            ended = EndedRequest(
                request_id, GRPC_METHOD, route, name, status.name, client, headers, record, bool(status)
            )
            reporter.report(ended, is_probe=bool(method and method.is_probe))

    async def _run(
        self, method: GrpcMethod | None, call: GrpcCall, record: RequestRecord
    ) -> tuple[GrpcStatus, str]:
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
        current_record.set(record)
        record.key = caller.name
        try:
            call.take_room(CALL_BYTES)
            if method.name == "ModelStreamInfer":
                with keys.watching(caller, partial(_revoke, call)):
                    await method.answer(call)
            else:
                await method.answer(call)
            return GrpcStatus.OK, ""
        except (asyncio.CancelledError, Exception) as ended:
            if isinstance(ended, asyncio.CancelledError | HTTPunkError):
                error = call.interruption or cancelled_error()
            else:
                error = reportable(ended)
            ended.__traceback__ = None  # its frames hold the messages, in a cycle with itself
        return status_of(error), error.message


def _revoke(call: GrpcCall) -> None:
    message = "The server's API keys have changed, and this stream's rights with them; open another."
    call.interrupt(HandrailError(message, ErrorCode.FORBIDDEN))
