"""For gRPC what `gate` is for HTTP: keys, request ids, counts and the call's log line."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any
from urllib.parse import unquote

import grpc
from grpc import StatusCode

from handrail.core.access import NO_KEY_SCOPE, cache_scope
from handrail.logs.lines import open_request
from handrail.protocols.grpc.statuses import Context
from handrail.server.admission import Admission, Keys
from handrail.server.records import UNMATCHED, RequestCounts, choose_request_id, log_request
from handrail.settings.options import AccessOptions

_Behaviour = Callable[[Any, Context], Awaitable[Any]]

_KEYLESS = Admission(None, NO_KEY_SCOPE)
_PROBES = frozenset({"ServerLive", "ServerReady", "Check"})
_CODE_NAMES: dict[object, str] = {key: code.name for code in StatusCode for key in (code, code.value[0])}


class GrpcGate(grpc.GenericRpcHandler):
    """gRPC reads a unary call's message before it runs the method, so a stranger's is run as a stream."""

    def __init__(
        self,
        services: Sequence[grpc.GenericRpcHandler],
        access: AccessOptions,
        counts: RequestCounts,
        *,
        logs_requests: bool,
    ) -> None:
        self._services = services
        self._keys = Keys(access) if access.api_keys else None
        self._counts = counts
        self._logs_requests = logs_requests

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        metadata: dict[str, Any] = dict(handler_call_details.invocation_metadata or ())
        handler: Any = next(filter(None, (one.service(handler_call_details) for one in self._services)), None)
        method = handler_call_details.method.rpartition("/")[2] if handler else UNMATCHED
        objection, scope = self._keys.admit(_text(metadata, "authorization")) if self._keys else _KEYLESS
        observed = partial(self._observe, method, choose_request_id(_text(metadata, "x-request-id")), scope)
        if objection:
            if method in _PROBES:
                return grpc.stream_unary_rpc_method_handler(partial(observed, partial(_probe, handler)))
            refusal = partial(_refuse, StatusCode.UNAUTHENTICATED, objection)
            return grpc.stream_stream_rpc_method_handler(partial(observed, refusal))
        if handler is None:
            refusal = partial(_refuse, StatusCode.UNIMPLEMENTED, "Handrail has no such method.")
            return grpc.stream_stream_rpc_method_handler(partial(observed, refusal))
        if handler.unary_unary:
            return grpc.unary_unary_rpc_method_handler(partial(observed, handler.unary_unary))
        return grpc.stream_stream_rpc_method_handler(partial(observed, handler.stream_stream))

    async def _observe(
        self,
        method: str,
        request_id: bytes,
        scope: str | None,
        behaviour: _Behaviour,
        request: object,
        context: Context,
    ) -> Any:
        began_s, status, request_ids = perf_counter(), "OK", [request_id]
        open_request.set(request_ids)
        cache_scope.set(scope)
        context.set_trailing_metadata((("x-request-id", request_id.decode()),))
        try:
            return await behaviour(request, context)
        except BaseException as error:
            unless_aborted = "CANCELLED" if isinstance(error, asyncio.CancelledError) else "UNKNOWN"
            status = _CODE_NAMES[code] if (code := context.code()) else unless_aborted
            raise
        finally:
            seconds = perf_counter() - began_s
            self._counts.count((method, status), seconds)
            if self._logs_requests or status != "OK":
                log_request("gRPC", method, status, seconds, _client(context))
            request_ids.clear()


async def _probe(handler: Any, unread: object, context: Context) -> Any:
    """No probe's answer depends on its request."""
    return await handler.unary_unary(b"", context)


async def _refuse(code: StatusCode, message: str, unread: object, context: Context) -> None:
    await context.abort(code, message)


def _text(metadata: dict[str, Any], name: str) -> bytes:
    return str(metadata.get(name, "")).encode(errors="replace")


def _client(context: Context) -> str:
    """gRPC gives ipv4:HOST:PORT, or ipv6:[HOST]:PORT with the brackets escaped."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]") or "unknown"
