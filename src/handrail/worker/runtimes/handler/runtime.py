"""Calls a handler once for each request. A stream is part of its call, so nothing else runs until it ends."""

import asyncio
import inspect
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

from handrail.core.events import Event
from handrail.core.limits import DEFAULT_LIMITS, RequestLimits
from handrail.core.requests import HandlerRequest
from handrail.core.runtime import Call
from handrail.core.specs import HandlerSpec
from handrail.worker.faults import failure_for
from handrail.worker.runtimes.handler.bodies import parse_body
from handrail.worker.runtimes.handler.errors import report_returned_error, reporting_exceptions
from handrail.worker.runtimes.handler.loading import build_handler
from handrail.worker.runtimes.handler.results import EVENT_STREAM, JSON, negotiate, render_result
from handrail.worker.runtimes.handler.streams import send_async_stream, send_stream


class HandlerRuntime:
    def __init__(
        self,
        handler: Callable[[Any], Any],
        limits: RequestLimits = DEFAULT_LIMITS,
        *,
        task: str | None = None,
        decodes_images: bool = True,
    ) -> None:
        self.details: dict[str, str] = {}
        self._handler = handler
        self._limits = limits
        self._decodes_images = decodes_images
        self._task = os.environ.get("HF_TASK", "") if task is None else task
        self._default_content_type = os.environ.get("DEFAULT_CONTENT_TYPE", "")
        self._default_accept = os.environ.get("DEFAULT_ACCEPT", "")
        self._loop: asyncio.AbstractEventLoop | None = None

    def execute(self, calls: Sequence[Call]) -> None:
        for call in calls:
            try:
                result = self.answer(call)
                call.ends_with_batch = call is calls[-1]
                call.finish(result)
            except Exception as error:
                call.fail(failure_for(error, call))

    def close(self) -> None:
        """A handler has no shutdown hook."""
        if self._loop:
            self._loop.close()

    def answer(self, call: Call) -> Event | None:
        """None after a stream."""
        assert isinstance(call.request, HandlerRequest)
        request = self._with_defaults(call.request)
        data = parse_body(request, self._task, self._limits, decodes_images=self._decodes_images)
        with reporting_exceptions():
            result = self._handler(data)
            if inspect.isawaitable(result):
                result = self._wait_for(result)
            if isinstance(result, Generator | AsyncGenerator):
                self._stream(result, call)
                return None
        holds_error = report_returned_error(result, call)
        rendered = render_result(result, request.accept)
        return replace(rendered, holds_error=True) if holds_error else rendered

    def _with_defaults(self, request: HandlerRequest) -> HandlerRequest:
        if self._default_content_type and not request.content_type:
            request = replace(request, content_type=self._default_content_type)
        if self._default_accept and request.accept in ("", "*/*"):
            request = replace(request, accept=self._default_accept)
        return request

    def _stream(self, items: Generator[Any, None, Any] | AsyncGenerator[Any, None], call: Call) -> None:
        assert isinstance(call.request, HandlerRequest)
        # Many clients ask for JSON whatever they expect, and each event is JSON.
        negotiate(call.request.accept, [EVENT_STREAM, JSON])
        if isinstance(items, Generator):
            send_stream(items, call)
        else:
            self._wait_for(send_async_stream(items, call))

    def _wait_for(self, awaitable: Awaitable[Any]) -> Any:
        """One loop, so that a session or lock outlives a call. It runs only here, so `asyncio.run` works."""
        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(awaitable)


def load_handler(spec: HandlerSpec) -> HandlerRuntime:
    return HandlerRuntime(build_handler(spec), spec.limits)
