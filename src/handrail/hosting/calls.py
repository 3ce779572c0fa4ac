"""A model's open requests. Each ends in exactly one final reply or one error."""

import asyncio
import itertools
from collections.abc import Iterable

from handrail.core.errors import ErrorCode
from handrail.core.frames import Failure, Reply
from handrail.core.model import Activity
from handrail.core.requests import Request


class OpenCalls:
    def __init__(self) -> None:
        self.waiting: dict[int, Request] = {}  # not yet sent to a worker, oldest first
        self._replies: dict[int, asyncio.Queue[Reply]] = {}  # waiting or sent
        self.generate_calls: dict[str, int] = {}
        self._ids = itertools.count()

    @property
    def activity(self) -> Activity:
        return Activity(len(self._replies) - len(self.waiting), len(self.waiting), self.generate_calls)

    def open(self, request: Request) -> tuple[int, asyncio.Queue[Reply]]:
        call_id = next(self._ids)
        self.waiting[call_id], self._replies[call_id] = request, asyncio.Queue()
        return call_id, self._replies[call_id]

    def close(self, call_id: int) -> None:
        self.waiting.pop(call_id, None)
        self._replies.pop(call_id, None)

    def route(self, reply: Reply) -> None:
        if replies := self._replies.get(reply.call_id):
            replies.put_nowait(reply)
            if reply.final:
                self.close(reply.call_id)

    def fail(self, call_ids: Iterable[int], message: str, code: ErrorCode) -> None:
        for call_id in list(call_ids):
            self.route(Reply(call_id, Failure(message, code), final=True))

    def fail_all(self, message: str, code: ErrorCode) -> None:
        self.fail(self._replies, message, code)
