"""A model as one queue in front of its copies.

Requests wait here, not in a worker, so a death fails only the ones that the worker held.
"""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Iterable
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event
from handrail.core.frames import Failure, Load
from handrail.core.model import Activity, ModelState
from handrail.core.requests import Request
from handrail.hosting.calls import OpenCalls
from handrail.hosting.instance import Instance
from handrail.hosting.plan import ModelPlan
from handrail.hosting.process import WorkerOptions

_SHUTTING_DOWN = "The server is shutting down."


async def run_together(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first failure ends the others, and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


class SupervisedModel:
    def __init__(self, plan: ModelPlan, options: WorkerOptions, copies: int = 1) -> None:
        self.info = plan.info
        self.spec = plan.spec  # what the next worker will load
        self.options = options
        self._calls = OpenCalls()
        if options.acceleration:
            self._calls.generate_calls.update(engine=0, transformers=0)
        self._is_stopped = False
        self._instances: set[Instance] = set()  # also those on their way in or out
        self._serving = [self._add_instance() for _ in range(copies)]

    @property
    def state(self) -> ModelState:
        states = {instance.state for instance in self._serving}
        return ModelState.READY if ModelState.READY in states else self._serving[0].state

    @property
    def details(self) -> dict[str, str]:
        copies = {"workers": str(len(self._serving))} if len(self._serving) > 1 else {}
        return self._serving[0].details | copies

    @property
    def activity(self) -> Activity:
        return self._calls.activity

    async def start(self) -> None:
        await run_together(instance.start() for instance in self._serving)

    async def reload(self) -> None:
        """Requests wait while new copies load, and go to the old ones after all if that fails.

        Even a constructor must not run beside a call, as it may warm up through the same temporary file.
        """
        successors = [self._add_instance() for _ in self._serving]
        try:
            await run_together(instance.pause() for instance in self._serving)
            await run_together(instance.start() for instance in successors)
            self._serving = successors
        finally:
            for instance in self._serving:
                instance.resume()
            if not self._is_stopped:
                await self._stop(self._instances.difference(self._serving))

    async def stop(self) -> None:
        self._is_stopped = True
        await self._stop(set(self._instances))
        self.kill()

    def kill(self) -> None:
        """Fail every open request and end the workers now. `stop` must still be awaited."""
        self._is_stopped = True
        for instance in self._instances:
            instance.kill()
        self._calls.fail_all(_SHUTTING_DOWN, ErrorCode.UNAVAILABLE)

    async def submit(self, request: Request) -> AsyncGenerator[Event, None]:
        if self._is_stopped:
            raise HandrailError(_SHUTTING_DOWN, ErrorCode.UNAVAILABLE)
        call_id, replies = self._calls.open(request)
        self._dispatch()
        try:
            while True:
                reply = await replies.get()
                if isinstance(reply.content, Failure):
                    raise HandrailError(reply.content.message, reply.content.code)
                if reply.content is not None:
                    yield reply.content
                if reply.final:
                    return
        finally:
            self._calls.close(call_id)
            for instance in self._serving:
                instance.cancel(call_id)

    def _add_instance(self) -> Instance:
        instance = Instance(self.options, self._calls, self._load_frame, self._dispatch, self._give_up)
        self._instances.add(instance)
        return instance

    def _load_frame(self) -> Load:
        return Load(self.spec, self.options.aliases, self.options.compat, self.options.acceleration)

    async def _stop(self, instances: set[Instance]) -> None:
        await asyncio.gather(*(instance.stop() for instance in instances))
        self._instances -= instances

    def _dispatch(self) -> None:
        for instance in self._serving:
            if self._calls.waiting and instance.is_free:
                instance.take([next(iter(self._calls.waiting))])

    def _give_up(self) -> None:
        if self.state is not ModelState.READY:
            message = f"'{self.info.name}' failed to restart; the server's log has the cause."
            self._calls.fail(self._calls.waiting, message, ErrorCode.UNAVAILABLE)
