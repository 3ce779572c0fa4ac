"""Takes an initialized Triton model through execute, is_ready and finalize."""

import asyncio
import inspect
import json
import logging
import threading
import traceback
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import triton_python_backend_utils as pb_utils
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.runtime import Call
from handrail.core.specs import TritonSpec
from handrail.patches.compat.hints import suggest_remedy
from handrail.worker.faults import failure_for
from handrail.worker.runtimes.triton.coroutines import ModelEventLoop
from handrail.worker.runtimes.triton.requests import ServedRequest
from handrail.worker.runtimes.triton.rescheduling import Rescheduler
from triton_python_backend_utils._host import BackendHost, Stage

logger = logging.getLogger("handrail")

# Whatever a model raises fails its requests, and the instance goes on.
_MODEL_FAILURES = (Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError)


class _WrongReturnError(Exception):
    """Its words are Triton's, as clients match on them."""


class TritonRuntime:
    def __init__(self, model: Any, spec: TritonSpec, host: BackendHost) -> None:
        self.details = {"version": str(spec.version), "instance": spec.instance_kind}
        self._model = model
        self._spec = spec
        self._host = host
        config = json.loads(spec.config_json)
        self._is_decoupled = pb_utils.using_decoupled_model_transaction_policy(config)
        is_iterative = bool(config.get("sequence_batching", {}).get("iterative_sequence"))
        self._rescheduler = Rescheduler(host.front, is_iterative)
        self._event_loop = ModelEventLoop()
        if inspect.iscoroutinefunction(model.execute):
            host.batch_threads.add(self._event_loop.thread_id())

    def execute(self, calls: Sequence[Call]) -> None:
        requests = []
        for call in calls:
            try:
                requests.append(ServedRequest(call, self._spec.name, self._is_decoupled))
            except HandrailError as error:
                call.fail(error)
                self._rescheduler.refuse(call)
        if not requests:
            return
        self._rescheduler.resume(requests)
        self._host.batch_threads.add(thread := threading.get_ident())
        try:
            self._answer(requests)
        except _MODEL_FAILURES as error:
            self._fail(requests, error)
        finally:
            self._host.batch_threads.discard(thread)

    def is_ready(self) -> bool:
        try:
            answer = self._event_loop.resolve(self._model.is_ready())
            if not isinstance(answer, bool | np.bool_):
                raise TypeError(f"is_ready() must return a bool, not {type(answer).__name__}")
        except _MODEL_FAILURES:
            logger.exception("The model '%s' failed in is_ready().", self._spec.name)
            return False
        return bool(answer)

    def close(self) -> None:
        self._host.stage = Stage.FINALIZING
        try:
            if hasattr(self._model, "finalize"):
                self._model.finalize()
        except _MODEL_FAILURES:
            logger.exception("The model '%s' failed in finalize().", self._spec.name)

    def _answer(self, requests: list[ServedRequest]) -> None:
        # A copy, as the model may sort or empty the list that it is given.
        returned = self._model.execute(list(requests))
        if not self._is_decoupled:
            _send_responses(
                requests, returned if type(returned) is list else self._event_loop.resolve(returned)
            )
        elif inspect.isawaitable(returned):
            self._event_loop.start(self._watch(requests, returned))
            return
        else:
            self._check_nothing_returned(returned)
        self._rescheduler.release(requests)

    async def _watch(self, requests: list[ServedRequest], execution: Awaitable[object]) -> None:
        """Nothing else waits for a decoupled model's coroutine, so that its batches overlap."""
        try:
            self._check_nothing_returned(await execution)
            self._rescheduler.release(requests)
        except _MODEL_FAILURES as error:
            self._fail(requests, error)

    def _fail(self, requests: list[ServedRequest], error: BaseException) -> None:
        logger.error("The model '%s' failed.", self._spec.name, exc_info=error)
        suggest_remedy(error)
        failure = HandrailError(self._describe(error), ErrorCode.USER_CODE)
        failure.__cause__ = error
        failure = failure_for(failure, requests[0].sender.call)
        for request in requests:
            request.sender.abandon(failure)
        self._rescheduler.release(requests)

    def _describe(self, error: BaseException) -> str:
        """The exception and the model's own line. The server's paths stay in the log."""
        cause = error if isinstance(error, _WrongReturnError) else f"{type(error).__name__}: {error}"
        text = f"Failed to process the request(s) for model '{self._spec.instance_name}', message: {cause}"
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if (file := Path(frame.f_code.co_filename)).is_relative_to(self._spec.model_folder):
                return f"{text} ({file.name}, line {line})"
        return text

    def _check_nothing_returned(self, returned: object) -> None:
        if returned is not None:
            raise _WrongReturnError(
                f"Python model '{self._spec.instance_name}' is using the decoupled mode "
                "and the execute function must return None."
            )


def _send_responses(requests: list[ServedRequest], returned: object) -> None:
    # None stands for an answer through the request's sender, which a thread may use at any later time.
    if returned is None:
        return
    for request, response in zip(requests, _checked_responses(returned, len(requests)), strict=True):
        if response is not None:
            if request.is_rescheduled:
                raise _WrongReturnError(  # the misspelling is Triton's
                    "Expected a None object in the execute function return list for reschduled request, "
                    f"found type '{type(response)}'."
                )
            request.sender.call.ends_with_batch = True
            request.sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def _checked_responses(returned: object, count: int) -> list[pb_utils.InferenceResponse | None]:
    if not isinstance(returned, list):
        raise _WrongReturnError(f"Expected a list in the execute return, found type '{type(returned)}'.")
    if len(returned) != count:
        raise _WrongReturnError(
            "Number of InferenceResponse objects do not match the number of InferenceRequest objects. "
            f"InferenceRequest(s) size is:{count}, and InferenceResponse(s) size is:{len(returned)}"
        )
    for item in returned:
        if item is not None and not isinstance(item, pb_utils.InferenceResponse):
            raise _WrongReturnError(
                "Expected an 'InferenceResponse' object in the execute function return list, "
                f"found type '{type(item)}'."
            )
    return returned
