"""What stands in a model's place until it has loaded, or after it has failed to."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from handrail.core.access import current_caller
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event
from handrail.core.model import Activity, Model, ModelInfo, ModelState
from handrail.core.queue_shares import QueueShares, full_queue_error
from handrail.core.requests import Request
from handrail.core.statistics import Statistics
from handrail.core.streams import GeneratorModel, stream
from handrail.timing.record import waiting_for_load


class PendingModel(GeneratorModel):
    """Requests wait here, and then go to the model or fail with the reason why there is none."""

    def __init__(
        self,
        info: ModelInfo,
        find: Callable[[str, int], Model],
        *,
        has_final_config: bool = False,
        max_waiting: int = 0,
    ) -> None:
        self.info = info
        self.has_final_config = has_final_config
        self.state = ModelState.LOADING
        self.details: dict[str, str] = {}
        self.statistics = Statistics()
        self._find = find
        self._max_waiting = max_waiting
        self._failure: str | None = None
        self._settled = asyncio.Event()
        self._waiting = QueueShares()

    @property
    def activity(self) -> Activity:
        return Activity(running=0, waiting=self._waiting.total)

    def settle(self, failure: str | None = None) -> None:
        self._failure = failure
        if failure:
            self.state = ModelState.FAILED
        self._settled.set()

    async def is_ready(self) -> bool:
        return False

    async def wait(self) -> None:
        self._waiting.add(key := current_caller.get().scope)
        try:
            with waiting_for_load(self.info.name):
                await self._settled.wait()
        finally:
            self._waiting.remove(key)

    async def answer(self, request: Request) -> AsyncGenerator[Event, None]:
        if not (
            self._settled.is_set() or self._waiting.has_room(current_caller.get().scope, self._max_waiting)
        ):
            raise full_queue_error(self.info.name, self._max_waiting, is_loading=True)
        await self.wait()
        if self._failure:
            raise HandrailError(self._failure, ErrorCode.UNAVAILABLE)
        async with aclosing(stream(self._find(self.info.name, self.info.version), request)) as events:
            async for event in events:
                yield event
