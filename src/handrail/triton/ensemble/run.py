"""One request's way through an ensemble: every step runs as soon as its inputs exist."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from handrail.core.backlog import Backlog
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import TensorFault, TensorResult
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.repository import Repository, TensorModel
from handrail.core.requests import Parameters, TensorRequest
from handrail.core.signature import Signature
from handrail.core.streams import cancel_once, stream
from handrail.triton.ensemble.dataflow import Dataflow, Row, TensorReader, TensorValue
from handrail.triton.ensemble.ports import input_port, output_port
from handrail.triton.ensemble.steps import Step
from handrail.triton.streams import NeedsStreamError

_NO_SEQUENCE: Parameters = {"sequence_id": 0, "sequence_start": False, "sequence_end": False}

# Far more than a batch, and yet an endless stream into a slow step cannot fill the memory with calls.
_DEFAULT_MAX_INFLIGHT = 1024

Work = Coroutine[Any, Any, None]


class EnsembleRun:
    """`request` has been admitted. The first error of any step ends the run, and cancels the other steps."""

    def __init__(
        self, ensemble: ModelInfo, request: TensorRequest, repository: Repository, backlog: Backlog
    ) -> None:
        self.ensemble = ensemble
        self.request = request
        self.flow = Dataflow(backlog)
        self._repository = repository
        self._tasks: set[asyncio.Task[None]] = set()
        self._error: BaseException | None = None

    async def respond(self, steps: Sequence[Step], max_inflight: int) -> AsyncGenerator[TensorResult, None]:
        signature = _signature(self.ensemble)
        stages = [_StepRun(self, step, max_inflight) for step in steps]
        outputs = self.flow.reader(self.request.output_names)
        for tensor in self.request.inputs:
            self.flow.put(tensor.name, TensorValue(tensor, signature.max_batch_size > 0))
        self.flow.end(signature.inputs)
        try:
            for stage in stages:
                self.spawn(stage.run)
            async for row in outputs.rows():
                # A stream still gets the responses that were whole before the error.
                if self._error and (not outputs.is_streamed or len(row) < len(self.request.output_names)):
                    break
                yield self._result(row, outputs)
            if self._error:
                raise self._error
        finally:
            self._cancel_tasks()
            self.flow.close()
            if self._tasks:
                await asyncio.wait(self._tasks)
            self._error = None  # its traceback holds this run, and the cycle would keep the tensors

    def spawn(self, work: Callable[[], Work]) -> None:
        task = asyncio.create_task(self._guard(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def find(self, step: Step) -> TensorModel:
        try:
            return self._repository.find(step.model_name, step.model_version)
        except HandrailError as error:
            raise self.blame(step, "the model is not loaded.", ErrorCode.UNAVAILABLE) from error

    def blame(self, step: Step, message: str, code: ErrorCode) -> HandrailError:
        return HandrailError(f"in ensemble '{self.ensemble.name}', step '{step.model_name}': {message}", code)

    async def _guard(self, work: Callable[[], Work]) -> None:
        try:
            await work()
        except Exception as error:
            self._error = self._error or error
            self._cancel_tasks()
            self.flow.end(self.request.output_names)

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            cancel_once(task)

    def _result(self, row: Row, outputs: TensorReader) -> TensorResult:
        missing = [name for name in self.request.output_names if name not in row]
        if missing and not outputs.is_streamed:
            raise HandrailError(
                f"in ensemble '{self.ensemble.name}', no step returned the output '{missing[0]}'."
            )
        signature, given = _signature(self.ensemble), self.request.parameters
        tensors = tuple(
            replace(output_port(signature, name, from_inside=True).fit(tensor, is_batched=batched), name=name)
            for name, (tensor, batched) in row.items()
        )
        parameters = {name: given.get(name, unset) for name, unset in _NO_SEQUENCE.items()}
        return TensorResult(tensors, parameters, is_last=outputs.is_spent and not self._error)


class _StepRun:
    """One step of one run. Its calls overlap, and their results go on in the order of the calls."""

    def __init__(self, run: EnsembleRun, step: Step, max_inflight: int) -> None:
        self._run = run
        self._step = step
        self._inputs = run.flow.reader(step.inputs.values())
        self._takes_stream = run.find(step).info.is_decoupled and run.ensemble.is_decoupled
        self._slots = asyncio.Semaphore(max_inflight or _DEFAULT_MAX_INFLIGHT)
        self._producers = 1  # the calls that are open, and `run` while it may make more
        if self._takes_stream or self._inputs.is_streamed:
            run.flow.streamed.update(step.outputs.values())

    async def run(self) -> None:
        turn = asyncio.Event()
        turn.set()
        async for row in self._inputs.rows():
            if not self._inputs.is_streamed:
                await self._call(row, turn)
            elif self._has_required_inputs(row):
                await self._slots.acquire()
                self._producers += 1
                own_turn, turn = turn, asyncio.Event()
                self._run.spawn(partial(self._call_in_turn, row, own_turn, turn))
        self._leave()

    async def _call_in_turn(self, row: Row, turn: asyncio.Event, next_turn: asyncio.Event) -> None:
        await self._call(row, turn)
        next_turn.set()
        self._slots.release()
        self._leave()

    async def _call(self, row: Row, turn: asyncio.Event) -> None:
        model, last = self._run.find(self._step), None
        try:
            async with aclosing(stream(model, self._request_for(model.info, row))) as events:
                async for event in events:
                    if isinstance(event, TensorFault):
                        raise HandrailError(event.message, event.code)
                    assert isinstance(event, TensorResult)
                    await turn.wait()
                    if event.is_last:
                        last = event
                    else:
                        self._pass_on(event, model.info)
            await turn.wait()
            # Nothing is awaited between this and `_leave`, so that its readers can tell that it is the last.
            if last:
                self._pass_on(last, model.info)
        except NeedsStreamError as error:  # however the client called
            message = f"{error.cause}, but of an ensemble's steps only a decoupled Triton model can stream."
            raise self._run.blame(self._step, message, error.code) from error
        except HandrailError as error:
            raise self._run.blame(self._step, error.message, error.code) from error

    def _has_required_inputs(self, row: Row) -> bool:
        """Where one stream is longer than another, the rest of it has nothing to pair with."""
        specs, streamed = _signature(self._run.find(self._step).info).inputs, self._run.flow.streamed
        return all(
            name in row or name not in streamed or (own in specs and specs[own].optional)
            for own, name in self._step.inputs.items()
        )

    def _request_for(self, member: ModelInfo, row: Row) -> TensorRequest:
        signature, request = _signature(member), self._run.request
        inputs = []
        for own, name in self._step.inputs.items():
            if name in row:
                tensor, is_batched = row[name]
                if own in signature.inputs:  # a reload may have removed it, which the model will report
                    tensor = input_port(signature, own).fit(tensor, is_batched=is_batched)
                inputs.append(replace(tensor, name=own))
        parameters = request.parameters
        if member.kind is not ModelKind.TRITON:
            # A view refuses what it does not know, but these are addressed to all of the steps.
            parameters = {name: value for name, value in parameters.items() if name in signature.inputs}
        return TensorRequest(
            tuple(inputs), tuple(self._step.outputs), request.request_id, parameters, self._takes_stream
        )

    def _pass_on(self, result: TensorResult, member: ModelInfo) -> None:
        is_batched = _signature(member).max_batch_size > 0
        for tensor in result.outputs:
            if name := self._step.outputs.get(tensor.name):
                self._run.flow.put(name, TensorValue(tensor, is_batched))

    def _leave(self) -> None:
        self._producers -= 1
        if not self._producers:
            self._run.flow.end(self._step.outputs.values())


def _signature(info: ModelInfo) -> Signature:
    assert info.signature is not None
    return info.signature
