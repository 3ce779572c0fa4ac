"""A deployment as a model, so that the protocols cannot tell it from a worker on this machine."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from handrail.cluster.link import Link
from handrail.cluster.packets import Call
from handrail.cluster.units import Offer
from handrail.core.access import cache_scope
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event, Readiness
from handrail.core.model import Activity, ModelState
from handrail.core.requests import GenerationRequest, Request, TensorRequest, TokenizeRequest
from handrail.core.statistics import Statistics
from handrail.triton.counting import Outcome


class RemoteModel:
    def __init__(self, link: Link, offer: Offer) -> None:
        self.info = offer.info
        self.spec = offer.engine
        self.reported: dict[str, str] = {}  # the details of one replica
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

    async def submit(self, request: Request) -> AsyncGenerator[Event, None]:
        if self._open >= max(self._link.replicas, 1) * self._link.unit.copies + self._max_waiting:
            limit = f"the limit is {self._max_waiting:,} (--max-queue)"
            raise HandrailError(f"The queue of '{self.info.name}' is full; {limit}.", ErrorCode.OVERLOADED)
        call = Call(self.info.name, self.info.version, request, self._adapter_of(request), cache_scope.get())
        self._open += 1
        try:
            async with aclosing(self._link.send(call)) as events:
                async for event in events:
                    yield event
        except HandrailError as error:
            self._timeouts += error.code is ErrorCode.TIMED_OUT
            raise
        finally:
            self._open -= 1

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
            answers = [
                event async for event in self._link.send(Call(self.info.name, self.info.version, None))
            ]
        except HandrailError:
            return False
        return answers == [Readiness(is_ready=True)]

    async def submit(self, request: Request) -> AsyncGenerator[Event, None]:
        assert isinstance(request, TensorRequest)
        assert self.info.signature
        with Outcome(self.statistics) as outcome:
            try:
                async with aclosing(super().submit(request)) as events:
                    async for event in events:
                        outcome.progress.rows = self.info.signature.count_rows(request)  # it was admitted
                        outcome.note(event)
                        yield event
            except HandrailError as error:
                if error.code is not ErrorCode.INVALID:
                    outcome.begin(rows=1)  # so that it counts as the model's failure
                raise
