"""An ensemble: a model that is made of others, and has no process of its own.

It looks its members up each time that it needs them, and so follows their reloads.
"""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from handrail.core.access import current_caller
from handrail.core.errors import HandrailError
from handrail.core.events import Event
from handrail.core.model import Activity, ModelInfo, ModelState
from handrail.core.queue_shares import QueueShares, full_queue_error
from handrail.core.repository import Repository, TensorModel
from handrail.core.requests import Request, TensorRequest
from handrail.core.statistics import Statistics
from handrail.core.streams import GeneratorModel
from handrail.timing.record import name_model
from handrail.triton.ensemble.run import EnsembleRun
from handrail.triton.ensemble.steps import read_steps, steps_for
from handrail.triton.statistics import RequestOutcome
from handrail.triton.streams import require_stream


class Ensemble(GeneratorModel):
    """`info.config_json` holds what `check_ensemble` returned."""

    def __init__(self, info: ModelInfo, repository: Repository, max_waiting: int) -> None:
        assert info.signature is not None
        assert info.config_json is not None
        config = json.loads(info.config_json)
        self.info = info
        self.details: dict[str, str] = {}
        self.statistics = Statistics()
        self._signature = info.signature
        self._repository = repository
        self._steps = read_steps(config)
        self._max_inflight: int = config["ensemble_scheduling"].get("max_inflight_requests", 0)
        self._max_waiting = max_waiting
        self._running = QueueShares()

    @property
    def state(self) -> ModelState:
        if (members := self._members()) is None:
            return ModelState.STOPPED
        states = (member.state for member in members)
        return max(states, key=_severity, default=ModelState.READY)

    @property
    def activity(self) -> Activity:
        failures = (member.activity.failure for member in self._members() or ())
        return Activity(self._running.total, 0, failure=next(filter(None, failures), ""))

    async def is_ready(self) -> bool:
        members = self._members()
        return members is not None and all(await asyncio.gather(*(member.is_ready() for member in members)))

    async def answer(self, request: Request) -> AsyncGenerator[Event, None]:
        assert isinstance(request, TensorRequest)
        name_model(self.info.name)
        has_room = self._running.has_room(key := current_caller.get().scope, self._max_waiting + 1)
        self._running.add(key)
        try:
            with RequestOutcome(self.statistics) as outcome:
                if not has_room:
                    raise full_queue_error(self.info.name, self._max_waiting)
                request = self._admit(request)
                outcome.begin(self._signature.count_rows(request))
                run = EnsembleRun(self.info, request, self._repository, self.backlog)
                steps = steps_for(request.output_names, self._steps)
                async with aclosing(run.respond(steps, self._max_inflight)) as results:
                    async for result in results:
                        outcome.note(result)
                        yield self._signature.present(result)
        finally:
            self._running.remove(key)

    def _admit(self, request: TensorRequest) -> TensorRequest:
        if self.info.is_decoupled:
            require_stream(request, f"The ensemble '{self.info.name}' has a decoupled model in it")
        return self._signature.admit(request)

    def _members(self) -> list[TensorModel] | None:
        """None while one of them is not loaded."""
        try:
            return [self._repository.find(step.model_name, step.model_version) for step in self._steps]
        except HandrailError:
            return None


def _severity(state: ModelState) -> tuple[bool, ...]:
    return state.makes_server_unready, not state.is_healthy, state is not ModelState.READY
