"""What a worker may ask of the front or tell it. This is all that travels against the flow of requests."""

from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from handrail.core.events import Event
from handrail.core.records import record
from handrail.core.requests import TensorRequest


@record
@dataclass(frozen=True, slots=True)
class CallModel:
    """Answered as the model answers a client."""

    name: str
    version: int | None
    request: TensorRequest
    blocks_batch: bool = False  # a thread that runs `execute` waits for the first response


@record
@dataclass(frozen=True, slots=True)
class LoadModel:
    """Answered by Done, as is UnloadModel."""

    name: str
    config_json: str | None = None


@record
@dataclass(frozen=True, slots=True)
class UnloadModel:
    name: str
    with_dependents: bool = False


@record
@dataclass(frozen=True, slots=True)
class IsModelReady:
    """Answered by Readiness."""

    name: str
    version: int | None = None


@record
class MetricKind(Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


@record
@dataclass(frozen=True, slots=True)
class DeclareFamily:
    """Declares a name for metrics, and is answered by Done."""

    name: str
    description: str
    kind: MetricKind


@record
@dataclass(frozen=True, slots=True)
class Series:
    """One of a model's own metrics. As a question it declares the series, and is answered by Reading."""

    family: str
    description: str
    kind: MetricKind
    labels: dict[str, str]
    buckets: tuple[float, ...] = ()


@record
@dataclass(frozen=True, slots=True)
class ChangeSeries:
    """Adds to a counter or gauge, or observes a value in a histogram."""

    series: Series
    amount: float
    replaces: bool = False  # set a gauge instead


@record
@dataclass(frozen=True, slots=True)
class Release:
    """`execute` has returned from a step of an iterative sequence."""

    sequence_id: int | str
    runs_again: bool


@record
@dataclass(frozen=True, slots=True)
class GenerateCalled:
    """User code called `generate()` under --accelerate."""

    on_engine: bool


@record
@dataclass(frozen=True, slots=True)
class Usage:
    """A runtime's own figures, by name, for the metrics. They replace those that it sent before."""

    values: dict[str, float]


Question = CallModel | LoadModel | UnloadModel | IsModelReady | DeclareFamily | Series
# These need no answer, and take effect before the worker's next frame is read.
Change = ChangeSeries | Release


class Asker(Protocol):
    """A worker, as the front sees it."""

    @property
    def batch_began_ns(self) -> int | None:
        """None between batches."""

    @property
    def held_calls(self) -> Iterable[object]: ...


@dataclass(slots=True)
class OpenAsk:
    asker: Asker
    cancel: Callable[[], object]  # when the worker withdraws it; unless replaced, this closes the answer


class Services(Protocol):
    """The front's side, for the workers of Triton models."""

    def answer(self, question: Question, ask: OpenAsk) -> AsyncGenerator[Event, None]:
        """Yield events, or raise one HandrailError. Closing the stream cancels the work."""

    def change(self, change: Change) -> None: ...


Notice = Change | GenerateCalled | Usage
