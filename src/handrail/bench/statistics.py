"""The arithmetic, from samples to a report. The report's fields are the keys of `--json`."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from handrail.bench.targets import RequestError, RequestSample

# The client is one event loop, so one core is all that it can use.
_SATURATED_CPU = 0.8


@dataclass(frozen=True, slots=True)
class Percentiles:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True)
class FailureCount:
    cause: str
    count: int
    example: str


@dataclass(frozen=True, slots=True)
class BenchReport:
    """Every figure but `failures` is of the requests that succeeded. None is "not measured"."""

    requests: int
    seconds: float
    requests_per_second: float | None
    prompt_tokens: int | None
    prompt_tokens_per_second: float | None
    output_tokens: int | None
    output_tokens_per_second: float | None
    latency_ms: Percentiles | None
    first_token_ms: Percentiles | None
    between_tokens_ms: Percentiles | None
    between_chunks_ms: Percentiles | None
    failures: tuple[FailureCount, ...]
    client_cpu: float
    client_saturated: bool
    interrupted: bool


class SampleStats:
    """Keeps bare numbers: a heap of samples would bring the collector's pauses into the latencies."""

    def __init__(self) -> None:
        self._latencies = array("d")
        self._first_tokens = array("d")
        self._token_gaps = array("d")
        self._chunk_gaps = array("d")
        self._prompt_tokens: int | None = 0
        self._output_tokens: int | None = 0
        self._failures: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, sample: RequestSample) -> None:
        self._latencies.append(sample.ended_s - sample.sent_s)
        self._prompt_tokens = _sum(self._prompt_tokens, sample.prompt_tokens)
        self._output_tokens = _sum(self._output_tokens, sample.output_tokens)
        if not sample.chunks_s:
            return
        first_s = sample.chunks_s[0]
        self._first_tokens.append(first_s - sample.sent_s)
        self._chunk_gaps.extend(later - earlier for earlier, later in pairwise(sample.chunks_s))
        # A reply that came as one chunk says nothing of the pace at which it was made.
        if len(sample.chunks_s) > 1 and sample.output_tokens and sample.output_tokens > 1:
            self._token_gaps.append((sample.ended_s - first_s) / (sample.output_tokens - 1))

    def fail(self, error: RequestError) -> None:
        self._failures[error.cause] += 1
        self._examples.setdefault(error.cause, error.detail)

    def report(self, seconds: float, *, client_cpu: float, interrupted: bool) -> BenchReport:
        requests = len(self._latencies)
        prompt_tokens, output_tokens = (
            (self._prompt_tokens, self._output_tokens) if requests else (None, None)
        )
        return BenchReport(
            requests=requests,
            seconds=seconds,
            requests_per_second=_rate(requests, seconds),
            prompt_tokens=prompt_tokens,
            prompt_tokens_per_second=_rate(prompt_tokens, seconds),
            output_tokens=output_tokens,
            output_tokens_per_second=_rate(output_tokens, seconds),
            latency_ms=_percentiles_ms(self._latencies),
            first_token_ms=_percentiles_ms(self._first_tokens),
            between_tokens_ms=_percentiles_ms(self._token_gaps),
            between_chunks_ms=_percentiles_ms(self._chunk_gaps),
            failures=tuple(
                FailureCount(cause, count, self._examples[cause])
                for cause, count in self._failures.most_common()
            ),
            client_cpu=client_cpu,
            client_saturated=client_cpu >= _SATURATED_CPU,
            interrupted=interrupted,
        )


def _sum(total: int | None, count: int | None) -> int | None:
    """A total that left some requests out would understate the rate, so there is none."""
    return None if total is None or count is None else total + count


def _rate(count: int | None, seconds: float) -> float | None:
    return count / seconds if count is not None and seconds else None


def _percentiles_ms(times_s: Sequence[float]) -> Percentiles | None:
    """Percentiles are by nearest rank, so each is a time that was seen."""
    if not (times := sorted(time * 1000 for time in times_s)):
        return None
    ranks = (math.ceil(len(times) * percent / 100) for percent in (50, 90, 99, 100))
    return Percentiles(math.fsum(times) / len(times), *(times[rank - 1] for rank in ranks))
