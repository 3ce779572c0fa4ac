"""Reading Server-Timing, and an OpenTelemetry collector on loopback."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import groupby

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from handrail.core.phases import Phase
from handrail.core.runtime import Call
from tests.support.servers import wait_until

_METRIC = re.compile(r'(\w+);(?:dur=(\d+\.\d+)|desc=(\d+)|desc="([\w%.~/-]+)")')


def read_timing(header):
    """Durations as floats, counts as integers, and names as they are written."""
    matches = [_METRIC.fullmatch(metric) for metric in header.split(", ")]
    assert all(matches), header
    return {one[1]: float(one[2]) if one[2] else int(one[3]) if one[3] else one[4] for one in matches}


def phases_of(timing):
    """In order. They never overlap, so they add up to no more than the total, but for rounding."""
    phases = {name: value for name, value in timing.items() if name in set(Phase)}
    assert sum(phases.values()) <= timing["total"] + 0.01 * len(phases)
    return list(phases)


def reports_of(runtime, request):
    """The phases that a runtime in this process goes through, and the tokens that it counts."""
    reports = []
    runtime.execute([call := Call(0, request, lambda reply: None, tell=reports.append)])
    wait_until(lambda: call.ended)
    return [phase for phase, _ in groupby(report.phase for report in reports)], reports[-1].tokens


def attributes_of(item):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in item.attributes}


class SpanCollector(services.TraceServiceServicer):
    def __init__(self):
        self.batches = []
        self.variables = {"OTEL_BSP_SCHEDULE_DELAY": "20", "no_proxy": "127.0.0.1"}

    def Export(self, request, context):  # noqa: N802
        self.batches += request.resource_spans
        return messages.ExportTraceServiceResponse()

    def spans(self, trace_id):
        spans = (span for batch in self.batches for scope in batch.scope_spans for span in scope.spans)
        return [span for span in spans if span.trace_id.hex() == trace_id]


@contextmanager
def http_collector():
    collector = SpanCollector()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                collector.Export(messages.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments): ...

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        collector.variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield collector
        finally:
            server.shutdown()


@contextmanager
def grpc_collector():
    collector, server = SpanCollector(), grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(collector, server)
    collector.variables |= {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
    }
    server.start()
    try:
        yield collector
    finally:
        server.stop(0).wait()
