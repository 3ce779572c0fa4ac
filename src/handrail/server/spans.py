"""A request that has ended, as OpenTelemetry's spans. The SDK's own thread sends them."""

import logging
import threading
import time
from collections.abc import Sequence
from importlib.metadata import entry_points

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from handrail.core.version import __version__
from handrail.server.records import GRPC_METHOD, UNMATCHED, EndedRequest
from handrail.timing.progress import critical_path

_FLUSH_S = 2.0  # the SDK would go on trying a dead collector for half a minute
_MAX_PHASE_SPANS = 256
_GRPC_FAULTS = ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE")
_CLIENT_ERRORS = ("", "invalid", "context_length_exceeded", "too_large", "not_found", "cancelled")
_OPERATIONS = {  # by a route's last part
    **dict.fromkeys(("embeddings", "embed"), "embeddings"),
    **dict.fromkeys(("transcriptions", "translations"), "transcription"),
    "rerank": "rerank",
}
_CHAT_ROUTES = ("/chat/completions", "/messages", "/responses")

_Attributes = dict[str, str | int]


class SpanTracer:
    def __init__(self, exporter_names: Sequence[str]) -> None:
        ours = Resource.create({"service.name": "handrail", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())  # so that the variables prevail
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in [*map(_load_exporter, exporter_names)]:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("handrail", __version__)
        # They log what is wrong with a client's header, and quote it.
        for name in ("opentelemetry.trace.span", "opentelemetry.baggage.propagation"):
            logging.getLogger(name).setLevel(logging.ERROR)

    def trace(self, ended: EndedRequest) -> str:
        record, epoch_ns = ended.record, time.time_ns() - time.monotonic_ns()
        name, attributes = _describe_grpc(ended) if ended.method == GRPC_METHOD else _describe_http(ended)
        attributes |= _describe_work(ended)
        span = self._tracer.start_span(
            name,
            _callers_context(ended),
            trace.SpanKind.SERVER,
            attributes,
            start_time=epoch_ns + record.began_ns,
        )
        if not span.is_recording():
            return ""
        parent, end_ns = trace.set_span_in_context(span), record.began_ns + round(record.times_ms[-1] * 1e6)
        for one in critical_path(record.calls, end_ns)[::-1][:_MAX_PHASE_SPANS]:
            child = self._tracer.start_span(
                one.phase.value,
                parent,
                attributes={"handrail.model": one.model},
                start_time=epoch_ns + one.start_ns,
            )
            child.end(epoch_ns + one.end_ns)
        if "error.type" in attributes:
            span.set_status(trace.StatusCode.ERROR)
        span.end(epoch_ns + end_ns)
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, name="flush", daemon=True)
        flushing.start()
        flushing.join(_FLUSH_S)


def _load_exporter(name: str) -> SpanExporter:
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    if name.startswith("otlp_proto"):  # Ray brings the SDK, and none of these
        raise ImportError(name)
    raise ValueError(f"no installed package has the exporter '{name}'.")


def _callers_context(ended: EndedRequest) -> Context:
    headers: dict[str, list[str]] = {}
    for name, value in ended.headers:
        headers.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
    return propagate.extract(headers, Context())


def _describe_http(ended: EndedRequest) -> tuple[str, _Attributes]:
    method = "_OTHER" if ended.method == "other" else ended.method
    name = "HTTP" if method == "_OTHER" else method
    attributes: _Attributes = {"http.request.method": method, "http.response.status_code": ended.status}
    if int(ended.status) >= 500:
        attributes["error.type"] = str(ended.status)
    if ended.route == UNMATCHED:  # its path may be anything, even a key
        return name, attributes
    return f"{name} {ended.route}", attributes | {"http.route": ended.route, "url.path": ended.path}


def _describe_grpc(ended: EndedRequest) -> tuple[str, _Attributes]:
    method = "_OTHER" if ended.route == UNMATCHED else ended.route
    attributes: _Attributes = {
        "rpc.system.name": "grpc",
        "rpc.method": method,
        "rpc.status_code": ended.status,
    }
    if ended.status in _GRPC_FAULTS:
        attributes["error.type"] = ended.status
    return "grpc" if method == "_OTHER" else method, attributes


def _describe_work(ended: EndedRequest) -> _Attributes:
    record = ended.record
    known: _Attributes = {
        "client.address": ended.client,
        "handrail.request_id": ended.id.decode(),
        "handrail.key": record.key,
        "handrail.model": record.model,
        "handrail.adapter": record.adapter,
        "handrail.error": (error := ended.error),
        "error.type": "" if error in _CLIENT_ERRORS else error,
    }
    if tokens := record.tokens:
        known |= {
            "gen_ai.operation.name": _operation_of(ended.route),
            "gen_ai.request.model": record.adapter or record.model,
            "gen_ai.usage.input_tokens": tokens.prompt,
            "gen_ai.usage.cache_read.input_tokens": tokens.cached,
            "gen_ai.usage.output_tokens": tokens.generated,
        }
    return {name: value for name, value in known.items() if value != ""}


def _operation_of(route: str) -> str:
    if route.endswith(_CHAT_ROUTES):
        return "chat"
    return _OPERATIONS.get(route.rpartition("/")[2], "text_completion")
