"""Records how a request went in its model's statistics, exactly once."""

import time
from types import TracebackType
from typing import Self

import msgspec

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event, TensorFault, TensorResult
from handrail.core.statistics import FailureReason, Statistics
from handrail.timing.progress import Execution, Progress


class RejectionError(HandrailError):
    """A queue is full, or a request has waited in it for too long."""

    def __init__(self, message: str) -> None:
        super().__init__(message, ErrorCode.UNAVAILABLE)


class RequestOutcome(msgspec.Struct, gc=False):
    """Of one request, from its check to its last response. It can be a `with` block around the whole."""

    _statistics: Statistics
    progress: Progress = msgspec.field(default_factory=Progress)
    _has_fault: bool = False
    _is_recorded: bool = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.record(error)

    def begin(self, rows: int) -> None:
        """For a model with no queue: the request is a batch of its own, and any error now is the model's."""
        self.progress.rows, self.progress.execution = rows, Execution(rows)

    def note(self, event: Event) -> None:
        """Comes before the event is passed on, as a caller that has its last response closes the stream."""
        if isinstance(event, TensorResult) and event.is_last:
            self.record()
        elif isinstance(event, TensorFault):
            self._has_fault = True

    def record(self, error: BaseException | None = None) -> None:
        if self._is_recorded:
            return
        self._is_recorded = True
        statistics, progress, now_ns = self._statistics, self.progress, time.monotonic_ns()
        statistics.last_inference_ms = time.time_ns() // 10**6
        if error is not None or self._has_fault:
            statistics.fail.add(now_ns - progress.arrived_ns)
            statistics.failures[self._reason(error)] += 1
            return
        execution = progress.execution or Execution(progress.rows, progress.arrived_ns)
        statistics.inference_count += progress.rows
        statistics.success.add(now_ns - progress.arrived_ns)
        statistics.queued_ns += execution.started_ns - progress.arrived_ns
        if not execution.is_counted:
            execution.is_counted = True
            statistics.batches[execution.rows].add(now_ns - execution.started_ns)

    def _reason(self, error: BaseException | None) -> FailureReason:
        code = error.code if isinstance(error, HandrailError) else None
        if isinstance(error, RejectionError) or code is ErrorCode.OVERLOADED:
            return FailureReason.REJECTED
        if code is ErrorCode.CANCELLED:
            return FailureReason.CANCELED
        if self._has_fault:
            return FailureReason.BACKEND
        if not isinstance(error, Exception):  # the stream was closed, or its task cancelled
            return FailureReason.CANCELED
        return FailureReason.BACKEND if self.progress.execution else FailureReason.OTHER
