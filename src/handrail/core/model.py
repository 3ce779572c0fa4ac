"""The seam between the protocols and whatever runs a model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic, Protocol, TypeVar

from handrail.core.access import current_caller
from handrail.core.backlog import Backlog
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event
from handrail.core.phases import Phase
from handrail.core.requests import Request
from handrail.core.signature import Signature

# InferenceClient sends "dummy" when it is given no name, and TGI's documentation has users send "tgi".
RESERVED_NAMES = ("dummy", "tgi")

# The pipelines that take another request besides a HandlerRequest.
EMBEDDING_TASKS = ("sentence-embeddings", "sentence-similarity")  # an EmbeddingRequest
SCORING_TASKS = ("text-ranking", "text-classification")  # a RankRequest or a ClassifyRequest
TRANSCRIPTION_TASKS = ("automatic-speech-recognition",)  # a TranscriptionRequest


class ModelKind(Enum):
    HANDLER = "handler"  # takes a HandlerRequest
    TRITON = "triton"  # takes a TensorRequest
    ENGINE = "engine"  # takes a GenerationRequest


class ModelState(Enum):
    LOADING = "loading"
    READY = "ready"
    IDLE = "idle"  # it has no workers, and a request will start them
    WAKING = "waking"  # one has, and waits for them
    WAKE_FAILED = "failed to load"  # they did not start, and the next request tries again
    RESTARTING = "restarting"
    STOPPED = "stopped"
    FAILED = "unavailable"  # it did not load, and the server runs on without it

    @property
    def is_healthy(self) -> bool:
        return self in (ModelState.READY, ModelState.IDLE, ModelState.WAKING)

    @property
    def makes_server_unready(self) -> bool:
        """Only a request tries a failed wake again, and a load balancer sends none to an unready server."""
        return not (self.is_healthy or self is ModelState.WAKE_FAILED)


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What is known of a model without running any of its code."""

    name: str
    kind: ModelKind
    version: int = 1
    signature: Signature | None = None  # of a model that takes tensors
    config_json: str | None = None  # its Triton config, with the defaults filled in
    platform: str = "python"  # as KServe's metadata has it
    is_ensemble: bool = False
    is_decoupled: bool = False
    adapters: tuple[str, ...] = ()  # the names that a GenerationRequest may choose at present
    task: str = ""  # of a pipeline, which is served as a handler is


@dataclass(frozen=True, slots=True)
class Activity:
    running: int  # requests that a worker has
    waiting: int
    generate_calls: dict[str, int] = field(default_factory=dict)  # under --accelerate, by what ran them
    usage: dict[str, float] = field(default_factory=dict)  # as the living workers last reported it, summed
    restarts: int = 0
    timeouts: int = 0
    begun: int = 0  # requests that have left the queue for a worker
    waited_s: float = 0.0  # by those, in all
    phases: dict[Phase, int] = field(default_factory=dict)  # of the running requests, where they are known
    failure: str = ""  # why a worker that should be serving is not; for clients


class Sink(Protocol):
    """Where a model pushes its answer. It is called on the event loop, and never from inside `submit`.

    It must not wait, or submit a request itself: the caller may be in the middle of a worker's frames.
    """

    def send(self, event: Event) -> None:
        """Raising a HandrailError cancels the work, and ends the request with that error."""

    def end(self, error: HandrailError | None) -> None:
        """Comes exactly once, after a cancellation too."""


Cancel = Callable[[], object]  # may be repeated, and does nothing once the request has ended


class Model(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    @property
    def state(self) -> ModelState: ...

    @property
    def details(self) -> dict[str, str]:
        """What the runtime reported when it loaded, such as its weight format."""

    @property
    def activity(self) -> Activity: ...

    @property
    def backlog(self) -> Backlog:
        """Shared by the callers that read its events at their own pace; see `core.streams`."""

    def submit(self, request: Request, sink: Sink) -> Cancel:
        """Either raises a HandrailError, to refuse the request, or goes on to end the sink."""


_M = TypeVar("_M", bound=Model)


class ModelsByName(Generic[_M]):
    """Models in the order they were given. A name keeps its place while it is unloaded."""

    def __init__(self, models: Iterable[_M] = ()) -> None:
        self._by_name: dict[str, list[_M]] = {}
        for model in models:
            self.put(model.info.name, [*self._by_name.get(model.info.name, ()), model])

    def __iter__(self) -> Iterator[_M]:
        return iter([model for versions in self._by_name.values() for model in versions])

    def put(self, name: str, versions: Iterable[_M]) -> None:
        """Serve these in place of whatever had the name."""
        self._by_name[name] = sorted(versions, key=lambda model: model.info.version)

    def versions(self, name: str) -> list[_M]:
        """Every served version of a model, lowest first."""
        if not (versions := self._by_name.get(name)):
            may_use = current_caller.get().may_use  # an ensemble or a model may pass the message on
            served = ", ".join(name for name, models in self._by_name.items() if models and may_use(name))
            message = (
                f"Request for unknown model: '{name}' is not found; this server has: {served or 'none'}."
            )
            raise HandrailError(message, ErrorCode.NOT_FOUND)
        return versions

    def find(self, name: str, version: int | None = None) -> _M:
        """The named model; its highest version unless one is given."""
        for model in reversed(self.versions(name)):
            if version in (None, model.info.version):
                return model
        message = f"Request for unknown model: '{name}' version {version} is not found."
        raise HandrailError(message, ErrorCode.NOT_FOUND)


class Catalog(ModelsByName[Model]):
    """The models that the server is meant to serve at present, whatever their state."""

    @property
    def is_ready(self) -> bool:
        return not any(model.state.makes_server_unready for model in self)

    def first(self) -> Model:
        for versions in self._by_name.values():
            if versions:
                return versions[-1]
        raise HandrailError("No model is loaded.", ErrorCode.NOT_FOUND)
