"""Where every request goes when it has ended: to the metrics, and if wanted to the log and a trace."""

from dataclasses import dataclass, field
from typing import Protocol

from handrail.server.records import EndedRequest, is_failure, log_request
from handrail.server.request_metrics import RequestCounts


class RequestTracer(Protocol):
    def trace(self, ended: EndedRequest) -> str:
        """Returns the id of its trace; empty if that is not sampled."""

    def close(self) -> None:
        """Send what is left, unless that takes long."""


@dataclass(slots=True)
class RequestReporter:
    counts: RequestCounts = field(default_factory=RequestCounts)
    logs_requests: bool = False
    tracer: RequestTracer | None = None

    def report(self, ended: EndedRequest, *, is_probe: bool = False) -> None:
        """Unless every request is logged or traced, it does nothing for a success, and may be left out."""
        trace_id = self.tracer.trace(ended) if self.tracer and not is_probe else ""
        if self.logs_requests or is_failure(ended.status):
            log_request(ended, trace_id)
