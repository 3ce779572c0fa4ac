"""Answers what a Triton model asks of the server: other models' work, loading, and its own metrics."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

from handrail.core.access import current_caller, require_admin
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Done, Event, Readiness, Reading
from handrail.core.repository import Repository, TensorModel
from handrail.core.streams import stream
from handrail.core.upstream import (
    CallModel,
    Change,
    ChangeSeries,
    DeclareFamily,
    IsModelReady,
    LoadModel,
    OpenAsk,
    Question,
    Release,
    Series,
    UnloadModel,
)
from handrail.triton.deadlocks import DeadlockDetector, Wait
from handrail.triton.model import TritonModel


class RepositoryServices:
    """For one loaded version of a model."""

    model: TritonModel  # set as soon as it is made, which takes its services

    def __init__(self, repository: Repository, deadlocks: DeadlockDetector) -> None:
        self._repository = repository
        self._deadlocks = deadlocks

    async def answer(self, question: Question, ask: OpenAsk) -> AsyncGenerator[Event, None]:
        match question:
            case CallModel():
                async with aclosing(self._call(question, ask)) as events:
                    async for event in events:
                        yield event
            case LoadModel(name, config_json):
                require_admin()
                with self._deadlocks.watch(self.model, ask.asker, blocks_batch=False):
                    await self._repository.load(name, config_json)
                yield Done()
            case UnloadModel(name, with_dependents):
                require_admin()
                with self._deadlocks.watch(self.model, ask.asker, blocks_batch=False):
                    await self._repository.unload(name, with_dependents=with_dependents)
                yield Done()
            case IsModelReady(name, version):
                yield Readiness(await self._is_ready(name, version))
            case DeclareFamily():
                self._repository.custom_metrics.declare_family(question, self)
                yield Done()
            case Series():
                yield Reading(self._repository.custom_metrics.declare(question, self).value)

    def change(self, change: Change) -> None:
        match change:
            case ChangeSeries():
                self._repository.custom_metrics.change(change)
            case Release():
                self.model.release(change)

    def close(self) -> None:
        """Its workers have gone."""
        self._repository.custom_metrics.release(self)

    async def _call(self, call: CallModel, ask: OpenAsk) -> AsyncGenerator[Event, None]:
        # A client may choose the name, as a model often takes it from an input.
        if not current_caller.get().may_use(call.name):
            cause = "It is not among the models of every API key that this call may be for."
            raise _not_ready(call.name, cause, ErrorCode.NOT_FOUND)
        with self._deadlocks.watch(self.model, ask.asker, blocks_batch=call.blocks_batch) as wait:
            # The caller may be ready first, and unlike a client it does not know to try again.
            await self._repository.wait_for_load(call.name)
            wait.loads = set()
            callee = self._find_callee(call)
            if isinstance(callee, TritonModel) and callee.info.is_decoupled:
                ask.cancel = partial(_cancel_stream, callee, wait, ask.cancel)
            async with aclosing(stream(callee, call.request)) as events:
                async for event in events:
                    wait.blocks_batch = False  # exec() returns with the first response
                    yield event

    def _find_callee(self, call: CallModel) -> TensorModel:
        """The refusals are in Triton's words, as models match on them."""
        try:
            callee = self._repository.find(call.name, call.version)
        except HandrailError as error:
            raise _not_ready(call.name, error.message, error.code) from None
        if callee.info.is_decoupled and not call.request.takes_stream:
            raise HandrailError(
                f"Model {call.name} is using the decoupled. The current BLS request call doesn't support "
                "models using the decoupled transaction policy. Pass decoupled=True to exec or async_exec."
            )
        return callee

    async def _is_ready(self, name: str, version: int | None) -> bool:
        try:
            model = self._repository.find(name, version)
        except HandrailError:
            return False
        return current_caller.get().may_use(name) and await model.is_ready()


def _not_ready(name: str, cause: str, code: ErrorCode) -> HandrailError:
    return HandrailError(
        f"Failed for execute the inference request. Model '{name}' is not ready. {cause}", code
    )


def _cancel_stream(callee: TritonModel, wait: Wait, end: Callable[[], object]) -> None:
    """As in Triton, a callee that has begun is only told. What it goes on to send still arrives."""
    call = next((call for call in wait.calls if not call.has_ended), None)
    if call and call.progress.execution:
        callee.signal_cancellation(call)
    else:
        end()
