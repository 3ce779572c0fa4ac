"""The requests that wait for a model's next load. If it is replaced first, the new version takes them.

Otherwise the old version would have to load again, and might displace the new one to do so.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial

from handrail.core.errors import HandrailError
from handrail.core.events import Event
from handrail.core.model import Cancel, Model, Sink
from handrail.core.requests import GenerationRequest, Request, TokenizeRequest
from handrail.supervisor.calls import OpenCall


class _MovableRequest:
    """The old version's sink."""

    def __init__(self, request: Request, sink: Sink, on_end: Callable[["_MovableRequest"], object]) -> None:
        self.request, self.sink = request, sink
        self.context = copy_context()  # with its caller and its record
        self.cancel_moved: Cancel | None = None
        self._on_end = on_end

    def send(self, event: Event) -> None:
        self.sink.send(event)

    def end(self, error: HandrailError | None) -> None:
        self._on_end(self)
        if not self.cancel_moved:
            self.sink.end(error)


class MovableRequests:
    def __init__(
        self, accept: Callable[[Request, Sink], OpenCall], cancel: Callable[[OpenCall], None]
    ) -> None:
        self._accept, self._cancel = accept, cancel
        self._calls: dict[_MovableRequest, OpenCall] = {}  # oldest first

    def submit(self, request: Request, sink: Sink) -> Cancel:
        movable = _MovableRequest(request, sink, self._forget)
        self._calls[movable] = self._accept(request, movable)
        return partial(self._cancel_wherever, movable)

    def move(self, successor: Model, awaits_load: Callable[[OpenCall], bool]) -> None:
        """One that the successor refuses, or whose adapter it lacks, stays."""
        for movable, call in self._calls.items():
            if call.has_ended or not (awaits_load(call) and _has_adapter(successor, movable.request)):
                continue
            with suppress(HandrailError):
                movable.cancel_moved = movable.context.run(successor.submit, movable.request, movable.sink)
        # Only now, as cancelling one request of a sequence ends its others.
        for call in [call for movable, call in self._calls.items() if movable.cancel_moved]:
            self._cancel(call)

    def _forget(self, movable: _MovableRequest) -> None:
        call = self._calls.pop(movable)
        if movable.cancel_moved:
            call.progress.error = None  # its wait so far is part of a request that goes on

    def _cancel_wherever(self, movable: _MovableRequest) -> None:
        if movable.cancel_moved:
            movable.cancel_moved()
        elif call := self._calls.get(movable):
            self._cancel(call)


def _has_adapter(model: Model, request: Request) -> bool:
    generation = request.generation if isinstance(request, TokenizeRequest) else request
    return not isinstance(generation, GenerationRequest) or generation.adapter in (None, *model.info.adapters)
