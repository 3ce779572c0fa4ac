"""One version of a Triton model: its instances under supervision, and the checks and counts around them."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from handrail.core.errors import HandrailError
from handrail.core.events import Event, TensorResult
from handrail.core.model import ModelState, Sink
from handrail.core.requests import Request, TensorRequest
from handrail.core.signature import Signature
from handrail.core.specs import TritonSpec
from handrail.core.statistics import Statistics
from handrail.core.upstream import Asker, Release, Services
from handrail.schemas.model_config import Config
from handrail.supervisor.calls import OpenCall
from handrail.supervisor.model import SupervisedModel
from handrail.supervisor.process import WorkerOptions
from handrail.supervisor.worker_client import WorkerClient
from handrail.targets.plan import ModelPlan
from handrail.timing.record import name_model
from handrail.triton.deadlocks import await_call
from handrail.triton.planning import failing_the_load
from handrail.triton.scheduling import preserves_ordering, scheduler_for
from handrail.triton.scheduling.clock import LoopClock
from handrail.triton.scheduling.iterative import IterativeScheduler
from handrail.triton.scheduling.ordering import ResponseOrder
from handrail.triton.statistics import RequestOutcome
from handrail.triton.streams import require_stream
from handrail.triton.warmup import read_warm_ups

_HAS_READINESS_HOOK = "is_ready"  # among a worker's details


class TritonModel(SupervisedModel):
    def __init__(self, plan: ModelPlan, options: WorkerOptions, services: Services) -> None:
        assert isinstance(plan.spec, TritonSpec)
        assert plan.info.signature
        self.statistics = Statistics()
        self.is_starting = True
        self._config: Config = json.loads(plan.spec.config_json)
        self._signature = plan.info.signature
        self._specs = list(_instance_specs(plan.spec, self._config))
        self._order = ResponseOrder() if preserves_ordering(self._config) else None
        with failing_the_load(plan.info.name):
            scheduler = scheduler_for(self._config, LoopClock(self.dispatch))
        super().__init__(plan, options, len(self._specs), scheduler=scheduler, services=services)

    @property
    def details(self) -> dict[str, str]:
        return {name: value for name, value in super().details.items() if name != _HAS_READINESS_HOOK}

    @property
    def overlaps(self) -> bool:
        return bool(self.options.acceleration and self.options.acceleration.overlaps)

    async def start(self, *, must_load: bool = False) -> None:
        folder = Path(self._specs[0].model_folder)
        with failing_the_load(self.info.name):
            self._warm_ups += await asyncio.to_thread(read_warm_ups, self._config, self._signature, folder)
        await super().start(must_load=must_load)
        self.is_starting = False

    def workers_for(self, call: OpenCall) -> list[Asker | None]:
        rank = self._scheduler.rank_of(call)
        return [instance.asker for index, instance in enumerate(self._serving) if rank in (None, index)]

    def signal_cancellation(self, call: OpenCall) -> None:
        """Its `is_cancelled()` turns true, and it stays open."""
        for instance in self._serving:
            instance.cancel(call)

    def release(self, release: Release) -> None:
        assert isinstance(self._scheduler, IterativeScheduler)
        self._scheduler.release(release.sequence_id, runs_again=release.runs_again)
        self.dispatch()

    async def is_ready(self) -> bool:
        """An instance that is being restarted has no say, as the others serve meanwhile."""
        if self.state in (ModelState.IDLE, ModelState.WAKING):
            return True  # a probe must not load it
        running = [instance for instance in self._serving if instance.state is ModelState.READY]
        probes = [instance.probe() for instance in running if _HAS_READINESS_HOOK in instance.details]
        return bool(running) and all(await asyncio.gather(*probes))

    def _accept(self, request: Request, sink: Sink) -> OpenCall:
        assert isinstance(request, TensorRequest)
        outcome = RequestOutcome(self.statistics)
        sink = _ResponseSink(sink, self._signature, outcome)
        try:
            if self.info.is_decoupled:
                require_stream(request, f"The model '{self.info.name}' is decoupled")
            request = self._signature.admit(request)
            outcome.progress.rows = self._signature.count_rows(request)
            call = self._open(request, outcome.progress, self._order.gate(sink) if self._order else sink)
        except HandrailError as error:
            name_model(self.info.name)
            outcome.record(error)
            raise
        await_call(self, call)
        return call

    def _hand_over(self, calls: Sequence[OpenCall], client: WorkerClient) -> None:
        client.send_batch(calls)
        if self._order:
            for call in calls:
                self._order.join(call.sink)

    def _spec_for(self, rank: int) -> TritonSpec:
        return self._specs[rank]


class _ResponseSink(msgspec.Struct):
    """Counts a request's responses, and gives them the shapes that its client is to see."""

    sink: Sink
    signature: Signature
    outcome: RequestOutcome

    def send(self, event: Event) -> None:
        self.outcome.note(event)
        self.sink.send(self.signature.present(event) if isinstance(event, TensorResult) else event)

    def end(self, error: HandrailError | None) -> None:
        self.outcome.record(error)
        self.sink.end(error)


def _instance_specs(spec: TritonSpec, config: Config) -> Iterator[TritonSpec]:
    for group in config["instance_group"]:
        kind = group["kind"].removeprefix("KIND_")
        for index in range(group["count"]):
            for device_id in group["gpus"] if kind == "GPU" else [0]:
                name = f"{group['name']}_{index}"
                yield replace(spec, instance_name=name, instance_kind=kind, device_id=device_id)
