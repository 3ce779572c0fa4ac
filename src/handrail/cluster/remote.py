"""A deployment as a model, so that the protocols cannot tell it from a worker on this machine."""

from handrail.cluster.link import Link
from handrail.cluster.packets import Call
from handrail.cluster.units import Offer
from handrail.core.access import cache_scope
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event
from handrail.core.model import Activity, Cancel, ModelState, Sink
from handrail.core.requests import GenerationRequest, Request, TensorRequest, TokenizeRequest
from handrail.core.statistics import Statistics
from handrail.core.streams import ObservedSink
from handrail.triton.statistics import RequestOutcome


class RemoteModel:
    def __init__(self, link: Link, offer: Offer) -> None:
        self.info = offer.info
        self.spec = offer.engine
        self.reported: dict[str, str] = {}  # the details of one replica
        self.backlog = link.backlog
        self._link = link
        self._max_waiting = offer.queue.max_waiting
        self._open = 0
        self._timeouts = 0

    @property
    def state(self) -> ModelState:
        return self._link.state

    @property
    def details(self) -> dict[str, str]:
        scaling = self._link.unit.scaling
        replicas = " to ".join(map(str, sorted({scaling.least, scaling.most})))
        return self.reported | {"replicas": replicas}

    @property
    def activity(self) -> Activity:
        """The queues are in the replicas, so this goes by what those can run at once."""
        running = min(self._open, self._link.replicas * self._link.unit.concurrency)
        return Activity(running, self._open - running, timeouts=self._timeouts)

    def submit(self, request: Request, sink: Sink) -> Cancel:
        if self._open >= max(self._link.replicas, 1) * self._link.unit.copies + self._max_waiting:
            limit = f"the limit is {self._max_waiting:,} (--max-queue)"
            raise HandrailError(f"The queue of '{self.info.name}' is full; {limit}.", ErrorCode.OVERLOADED)
        call = Call(self.info.name, self.info.version, request, self._adapter_of(request), cache_scope.get())
        cancel = self._link.submit(call, ObservedSink(sink, on_end=self._count_end))
        self._open += 1
        return cancel

    def _count_end(self, error: HandrailError | None) -> None:
        self._open -= 1
        self._timeouts += error is not None and error.code is ErrorCode.TIMED_OUT

    def _adapter_of(self, request: Request) -> str:
        generation = request.generation if isinstance(request, TokenizeRequest) else request
        name = generation.adapter if isinstance(generation, GenerationRequest) else None
        return name if name and name in self._link.unit.adapters else ""  # a replica refuses any other


class RemoteTritonModel(RemoteModel):
    def __init__(self, link: Link, offer: Offer) -> None:
        super().__init__(link, offer)
        self.statistics = Statistics()

    async def is_ready(self) -> bool:
        if self.state is not ModelState.READY or not self._link.unit.scaling.least:
            return self.state is ModelState.READY  # a probe must not keep a model from scaling to zero
        try:
            return await self._link.probe(Call(self.info.name, self.info.version, None))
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
