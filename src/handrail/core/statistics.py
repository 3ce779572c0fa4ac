"""What one version of a tensor model has done, as Triton counts it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum


class FailureReason(Enum):
    REJECTED = "REJECTED"  # by its queue: full, or waited too long
    CANCELED = "CANCELED"
    BACKEND = "BACKEND"  # by the model
    OTHER = "OTHER"


@dataclass(slots=True)
class Duration:
    count: int = 0
    ns: int = 0

    def add(self, ns: int) -> None:
        self.count += 1
        self.ns += ns


@dataclass(slots=True)
class Statistics:
    last_inference_ms: int = 0  # since the epoch
    inference_count: int = 0  # rows of the requests that succeeded
    success: Duration = field(default_factory=Duration)  # from arrival to the last response
    fail: Duration = field(default_factory=Duration)
    queued_ns: int = 0  # by the requests that succeeded
    failures: Counter[FailureReason] = field(default_factory=Counter)
    batches: dict[int, Duration] = field(default_factory=lambda: defaultdict(Duration))  # by rows

    @property
    def queue(self) -> Duration:
        return Duration(self.success.count, self.queued_ns)

    @property
    def compute(self) -> Duration:
        return Duration(self.success.count, self.success.ns - self.queued_ns)

    @property
    def execution_count(self) -> int:
        return sum(batch.count for batch in self.batches.values())
