"""A deployment as a model, so that the protocols cannot tell it from a worker on this machine."""

from functools import partial

from handrail.cluster.client import DeploymentClient
from handrail.cluster.packets import ReplicaCall
from handrail.cluster.units import DeclaredModel
from handrail.core.access import current_caller
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event
from handrail.core.model import Activity, Cancel, ModelState, Sink
from handrail.core.queue_shares import QueueShares, full_queue_error
from handrail.core.requests import GenerationRequest, Request, TensorRequest, TokenizeRequest
from handrail.core.statistics import Statistics
from handrail.core.streams import ObservedSink
from handrail.core.usage import GenerationCounts
from handrail.timing.progress import Progress
from handrail.timing.record import current_record, name_model
from handrail.triton.statistics import RequestOutcome


class RemoteModel:
    def __init__(self, client: DeploymentClient, declared: DeclaredModel) -> None:
        self.info = declared.info
        self.spec = declared.engine
        self.reported: dict[str, str] = {}  # the details of one replica
        self.backlog = client.backlog
        self._client = client
        self._max_waiting = declared.queue.max_waiting
        self._open = QueueShares()
        self._timeouts = 0
        self._generations = GenerationCounts() if self.spec else None

    @property
    def state(self) -> ModelState:
        return self._client.state

    @property
    def details(self) -> dict[str, str]:
        scaling = self._client.unit.scaling
        replicas = " to ".join(map(str, sorted({scaling.least, scaling.most})))
        return self.reported | {"replicas": replicas}

    @property
    def activity(self) -> Activity:
        """The queues are in the replicas, so this goes by what those can run at once."""
        running = min(self._open.total, self._client.replicas * self._client.unit.concurrency)
        usage = dict(self._generations.values) if self._generations else {}
        return Activity(running, self._open.total - running, usage=usage, timeouts=self._timeouts)

    def submit(self, request: Request, sink: Sink) -> Cancel:
        name_model(self.info.name)
        key, copies = current_caller.get().scope, max(self._client.replicas, 1) * self._client.unit.copies
        if not self._open.has_room(key, copies + self._max_waiting):
            raise full_queue_error(self.info.name, self._max_waiting)
        call = ReplicaCall(
            self.info.name, self.info.version, request, self._adapter_of(request), current_caller.get()
        )
        progress = Progress()
        cancel = self._client.submit(
            call, ObservedSink(sink, on_end=partial(self._count_end, key, progress)), progress
        )
        self._open.add(key)
        if isinstance(request, GenerationRequest):
            progress.expect_generation(request)
        if record := current_record.get():
            record.add(self.info.name, progress)
        return cancel

    def _count_end(self, key: str | None, progress: Progress, error: HandrailError | None) -> None:
        if self._generations:
            self._generations.count(progress.first_token_s, progress.tokens)
        self._open.remove(key)
        self._timeouts += error is not None and error.code is ErrorCode.TIMED_OUT

    def _adapter_of(self, request: Request) -> str:
        generation = request.generation if isinstance(request, TokenizeRequest) else request
        name = generation.adapter if isinstance(generation, GenerationRequest) else None
        return name if name and name in self._client.unit.adapters else ""  # a replica refuses any other


class RemoteTritonModel(RemoteModel):
    def __init__(self, client: DeploymentClient, declared: DeclaredModel) -> None:
        super().__init__(client, declared)
        self.statistics = Statistics()

    async def is_ready(self) -> bool:
        if self.state is not ModelState.READY or not self._client.unit.scaling.least:
            return self.state is ModelState.READY  # a probe must not keep a model from scaling to zero
        try:
            return await self._client.probe(ReplicaCall(self.info.name, self.info.version, None))
        except HandrailError:
            return False

    def submit(self, request: Request, sink: Sink) -> Cancel:
        assert isinstance(request, TensorRequest)
        signature, outcome = self.info.signature, RequestOutcome(self.statistics)

        def note(event: Event) -> None:
            assert signature
            outcome.progress.rows = signature.count_rows(request)  # it was admitted
            outcome.note(event)

        def record(error: HandrailError | None) -> None:
            if error and error.code is not ErrorCode.INVALID:
                outcome.begin(rows=1)  # so that it counts as the model's failure
            outcome.record(error)

        try:
            return super().submit(request, ObservedSink(sink, note, record))
        except HandrailError as error:
            record(error)
            raise
