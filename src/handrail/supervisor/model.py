"""A model as one scheduler in front of its copies.

Requests wait here, so a death fails only the ones that the worker had begun. The one copy of a quick model
is sent some early; if it dies first, they come back.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from handrail.core.access import NO_KEY_SCOPE, current_caller, salt_for
from handrail.core.backlog import Backlog
from handrail.core.errors import ErrorCode, HandrailError, cancelled_error
from handrail.core.model import Activity, Cancel, Model, ModelState, Sink
from handrail.core.phases import Phase
from handrail.core.queue_shares import QueueShares, full_queue_error
from handrail.core.requests import GenerationRequest, Request
from handrail.core.specs import EngineSpec, HandlerSpec, PipelineSpec, RuntimeSpec, TritonSpec
from handrail.core.upstream import Services
from handrail.core.usage import LOADS, MEMORY_BYTES, GenerationCounts
from handrail.supervisor.calls import ModelCounters, OpenCall
from handrail.supervisor.instance import SHUTTING_DOWN, Instance, InstanceContext
from handrail.supervisor.movable import MovableRequests
from handrail.supervisor.process import WorkerOptions
from handrail.supervisor.residency import Residency
from handrail.supervisor.scheduler import FairScheduler, RequestScheduler
from handrail.supervisor.worker_client import WarmUp, WorkerClient
from handrail.system.private_folders import PrivateFolders
from handrail.targets.memory_estimates import MemoryEstimate, estimate_memory
from handrail.targets.plan import ModelPlan
from handrail.timing.progress import Progress
from handrail.timing.record import current_record, name_model
from handrail.wire.frames import Load


async def run_together(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first failure ends the others, and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


class SupervisedModel:
    def __init__(
        self,
        plan: ModelPlan,
        options: WorkerOptions,
        copies: int = 1,
        *,
        scheduler: RequestScheduler | None = None,
        services: Services | None = None,
    ) -> None:
        self.info = plan.info
        self.spec = plan.spec  # what the next worker will load
        self.options = options
        self._scheduler = scheduler or FairScheduler()
        # With a choice of copy, a call that is sent early might have done better elsewhere.
        self._sends_early = copies == 1 and self._scheduler.allows_early
        self._services = services
        self._warm_ups: list[WarmUp] = []
        self.backlog = Backlog()
        self.diversion: Model | None = None  # takes its new requests, while and after it is replaced
        self._calls: dict[int, OpenCall] = {}  # those that have not ended, oldest first
        self._shares = QueueShares()  # of those
        self._call_ids = itertools.count()
        self._emptied: asyncio.Event | None = None
        self._counters = ModelCounters({"engine": 0, "transformers": 0} if options.acceleration else {})
        self._generations = GenerationCounts() if isinstance(plan.spec, EngineSpec) else None
        self._is_stopped = False
        self._awaits_load = True  # no copy can take a call until one has loaded
        self._residency = Residency(self, options, self._scheduler, self._calls)
        self._movable = MovableRequests(self._accept, self._cancel)
        self._instances: set[Instance] = set()  # also those on their way in or out
        self._serving = [self._add_instance(rank) for rank in range(copies)]

    @property
    def state(self) -> ModelState:
        if state := self._residency.state:
            return state
        states = {instance.state for instance in self._serving}
        return ModelState.READY if ModelState.READY in states else self._serving[0].state

    @property
    def details(self) -> dict[str, str]:
        copies = {"workers": str(len(self._serving))} if len(self._serving) > 1 else {}
        return self._serving[0].details | copies

    @property
    def activity(self) -> Activity:
        is_waiting = [call.progress.execution is None for call in self._calls.values()]
        is_waiting += [True] * (self.diversion.activity.waiting if self.diversion else 0)
        usage = self._counters.usage | (self._generations.values if self._generations else {})
        for instance in self._instances:
            for name, value in instance.usage.items():
                usage[name] += value
        if self.options.memory:
            usage[MEMORY_BYTES], usage[LOADS] = (
                self._residency.footprint.measured_bytes,
                self._residency.loads,
            )
        counters = self._counters
        counts = (counters.restarts, counters.timeouts, counters.begun, counters.waited_ns / 1e9)
        running, waiting = is_waiting.count(False), is_waiting.count(True)
        phases = Counter(call.progress.phase for call in self._calls.values() if call.progress.execution)
        restarts = (self.hide_paths(instance.failure) for instance in self._serving if instance.failure)
        failure = self._residency.failure or next(restarts, "")
        return Activity(running, waiting, counters.generate_calls, dict(usage), *counts, phases, failure)

    async def start(self, *, must_load: bool = False) -> None:
        """It may stay idle, if it is lazy or finds no room. `stop` is due even if this raises."""
        jobs = [self._residency.start(must_load=must_load)]
        if self.options.advise:
            jobs.append(asyncio.to_thread(self.options.advise, self.info.name, self.spec))
        await run_together(jobs)

    async def wake(self) -> None:
        """Return when it has loaded."""
        await self._residency.wake()

    async def unload(self) -> None:
        """Finish the work that has begun, and end the workers. The next request starts them again."""
        await self._residency.unload()

    async def drain(self) -> None:
        """Return when every open request has ended."""
        while self._calls:
            self._emptied = self._emptied or asyncio.Event()
            await self._emptied.wait()

    async def stop(self) -> None:
        self._is_stopped = True
        self._residency.cancel()
        await self._residency.wait_for_transition()
        await self._stop(set(self._instances))
        self.kill()
        await self._residency.leave()

    def kill(self) -> None:
        """Fail every open request and end the workers now. `stop` must still be awaited."""
        self._is_stopped = True
        self._residency.cancel()
        for instance in self._instances:
            instance.kill()
        self.fail_waiting(SHUTTING_DOWN)

    def submit(self, request: Request, sink: Sink) -> Cancel:
        if self.diversion:
            return self.diversion.submit(request, sink)
        if self._residency.is_serving:
            return partial(self._cancel, self._accept(request, sink))
        return self._movable.submit(request, sink)

    def move_waiting(self, successor: Model) -> None:
        """Give it the requests that wait for this one's next load."""
        self._movable.move(successor, self._residency.awaits_load)

    # For its residency.

    @property
    def clients(self) -> list[WorkerClient]:
        return [instance.newest_client for instance in self._instances if instance.newest_client]

    def estimate_memory(self) -> MemoryEstimate:
        return estimate_memory(self.spec, len(self._serving))

    async def start_workers(self) -> None:
        await run_together(instance.start() for instance in self._serving)

    async def stop_workers(self) -> None:
        former, self._serving = (
            self._serving,
            [self._add_instance(rank) for rank in range(len(self._serving))],
        )
        for rank, instance in enumerate(former):
            self._serving[rank].details = instance.details
            self._scheduler.reset_rank(rank)
        self._note_loading()
        await self._stop(set(former))

    def hide_paths(self, message: str) -> str:
        spec, folders = self.spec, PrivateFolders()
        folders.add(
            [Path(spec.model_folder if isinstance(spec, HandlerSpec | TritonSpec) else spec.folder).parent]
        )
        return folders.hide(message)

    def _accept(self, request: Request, sink: Sink) -> OpenCall:
        return self._open(request, Progress(), sink)

    def _open(self, request: Request, progress: Progress, sink: Sink) -> OpenCall:
        if self._is_stopped:
            raise HandrailError(SHUTTING_DOWN, ErrorCode.UNAVAILABLE)
        caller, max_waiting = current_caller.get(), self.options.queue.max_waiting
        if not self._shares.has_room(scope := caller.scope, len(self._serving) + max_waiting):
            name_model(self.info.name)
            raise full_queue_error(self.info.name, max_waiting)
        if scope != NO_KEY_SCOPE and isinstance(request, GenerationRequest):
            # Scopes are equally long, so no client's salt can complete another key's.
            request = replace(request, cache_salt=salt_for(scope) + request.cache_salt)
        call = OpenCall(next(self._call_ids), request, progress, scope, sink, self._on_end, caller=caller)
        self._residency.add(call)
        self._calls[call.id] = call
        self._shares.add(scope)
        if record := current_record.get():
            record.add(self.info.name, progress)
        if self._generations and isinstance(request, GenerationRequest):
            progress.expect_generation(request)
        if self._awaits_load:
            progress.enter(Phase.LOAD, progress.arrived_ns)
        self.dispatch()
        return call

    def _cancel(self, call: OpenCall) -> None:
        if not (call.has_ended or call.is_answered):
            call.has_ended = True
            del self._calls[call.id]
            self._shares.remove(call.scope)
            self._close(call, cancelled_error())

    def _on_end(self, call: OpenCall, error: HandrailError | None) -> None:
        del self._calls[call.id]
        self._shares.remove(call.scope)
        if call.is_answered:
            self._close(call, error)
        else:  # whatever ended it, such as its scheduler, may be halfway through a change
            asyncio.get_running_loop().call_soon(self._close, call, error)

    def _close(self, call: OpenCall, error: HandrailError | None) -> None:
        assert call.sink
        call.progress.end(error)
        if self._generations:
            self._generations.count(call.progress.first_token_s, call.progress.tokens)
        self._residency.remove(call)
        if not call.is_answered:
            for instance in self._serving:
                instance.cancel(call)
            self.dispatch()  # it may have stood in the way of others
        if self._emptied and not self._calls:
            self._emptied.set()
            self._emptied = None
        sink, call.sink = call.sink, None  # which may hold this call: the cycle would keep both for the GC
        sink.end(error)

    def _spec_for(self, rank: int) -> RuntimeSpec:
        return self.spec

    def _add_instance(self, rank: int) -> Instance:
        options = self.options
        context = InstanceContext(
            options,
            self._services,
            self._counters,
            self._warm_ups,
            load_frame=lambda: Load(
                self._spec_for(rank), options.aliases, options.compat, options.acceleration
            ),
            on_free=self.dispatch,
            on_death=self._reset_rank,
            on_failed_restart=self._give_up,
        )
        self._instances.add(instance := Instance(context))
        return instance

    async def _stop(self, instances: set[Instance]) -> None:
        await asyncio.gather(*(instance.stop() for instance in instances))
        self._instances -= instances

    def _note_loading(self) -> None:
        if self._awaits_load != (self.state is not ModelState.READY):
            self._awaits_load = not self._awaits_load
            for call in self._calls.values():
                if call.progress.execution is None:
                    call.progress.enter(Phase.LOAD if self._awaits_load else Phase.QUEUE)

    def dispatch(self) -> None:
        if self._residency.withholds_calls:
            return
        if self._awaits_load:
            self._note_loading()
        if (scheduler := self._scheduler).is_empty:
            return
        ranked: Iterable[tuple[int, Instance]] = enumerate(self._serving)
        if len(self._serving) > 1 and isinstance(self.spec, PipelineSpec):  # each may hold many calls
            ranked = sorted(ranked, key=lambda pair: pair[1].held_count)
        for rank, instance in ranked:
            while (client := instance.free_client(self._sends_early)) and (calls := scheduler.take(rank)):
                self._hand_over(calls, client)
                if scheduler.is_empty:
                    return

    def _hand_over(self, calls: Sequence[OpenCall], client: WorkerClient) -> None:
        client.send_batch(calls)

    def _reset_rank(self, instance: Instance, unbegun: Sequence[OpenCall]) -> None:
        self._scheduler.put_back(unbegun)
        self._note_loading()
        if instance in self._serving:
            self._scheduler.reset_rank(self._serving.index(instance))
            self.dispatch()

    def _give_up(self) -> None:
        if self.state is not ModelState.READY:
            self.fail_waiting(f"'{self.info.name}' failed to restart; the server's log has the cause.")

    def fail_waiting(self, message: str) -> None:
        waiting = [call for call in self._calls.values() if call.progress.execution is None]
        for call in waiting:
            call.end(HandrailError(message, ErrorCode.UNAVAILABLE))
        for call in waiting:
            self._scheduler.remove(call)
