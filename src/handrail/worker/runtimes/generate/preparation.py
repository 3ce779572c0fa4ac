"""Turning a request into a prompt: once for all of its choices, and only while its client waits."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from handrail.core.access import NO_KEY_SCOPE
from handrail.core.errors import ErrorCode, HandrailError, cancelled_error
from handrail.core.owner import Owner
from handrail.core.requests import GenerationRequest, RequestGroup
from handrail.core.runtime import Call

_T = TypeVar("_T")
_POLL_S = 0.1

IsCancelled = Callable[[], bool]


def check_cancelled(is_cancelled: IsCancelled) -> None:
    if is_cancelled():
        raise cancelled_error()


@contextmanager
def slot(slots: threading.Semaphore, is_cancelled: IsCancelled) -> Iterator[None]:
    while not slots.acquire(timeout=_POLL_S):
        check_cancelled(is_cancelled)
    try:
        yield
    finally:
        slots.release()


class _SharedSteps:
    def __init__(self, request: GenerationRequest) -> None:
        self.prompt = request.prompt
        self.members = 0
        self.turn = threading.Semaphore()
        self.results: dict[Hashable, Any] = {}


class Preparation:
    """One generation on its way to the model. Drop it once the prompt is built, as it holds the steps."""

    def __init__(
        self,
        request: GenerationRequest,
        is_cancelled: IsCancelled = lambda: False,
        key: str | None = NO_KEY_SCOPE,
        shared: _SharedSteps | None = None,
    ) -> None:
        self.request = request
        self.owner = Owner(key, request.share or object())
        self.is_cancelled = is_cancelled
        self._shared = shared or _SharedSteps(request)

    def once(self, step: Hashable, work: Callable[[], _T]) -> _T:
        """The first of a group does the work, and the others get its result or its refusal. Do not nest."""
        results = self._shared.results
        with slot(self._shared.turn, self.is_cancelled):
            if step not in results:
                try:
                    results[step] = work()
                except HandrailError as error:
                    if error.code is not ErrorCode.CANCELLED:
                        results[step] = _without_traceback(error)
                    raise
        result: _T = results[step]
        if isinstance(result, HandrailError):
            raise _without_traceback(result)
        return result


def _without_traceback(error: HandrailError) -> HandrailError:
    """Its frames would keep the prompt alive, in a cycle."""
    return type(error)(error.message, error.code)


class RequestGroups:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._incomplete: dict[RequestGroup, _SharedSteps] = {}

    def join(self, call: Call, is_cancelled: IsCancelled) -> Preparation:
        """Also trades the call's own copy of the prompt for its group's."""
        request = call.request
        assert isinstance(request, GenerationRequest)
        if (group := request.group) is None:
            return Preparation(request, is_cancelled, call.scope)
        with self._lock:
            if (shared := self._incomplete.get(group)) is None:
                shared = self._incomplete[group] = _SharedSteps(request)
                # The others may never come: their client has left, or another worker has them.
                weakref.finalize(call, self._incomplete.pop, group, None)
            shared.members += 1
            if shared.members == group.size:
                self._incomplete.pop(group, None)
        call.request = request = replace(request, prompt=shared.prompt)
        return Preparation(request, is_cancelled, call.scope, shared)
