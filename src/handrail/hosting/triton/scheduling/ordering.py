"""`preserve_ordering`: responses leave in the order that their requests went to the instances."""

import asyncio
from collections import OrderedDict

from handrail.hosting.calls import OpenCall


class ResponseLine:
    def __init__(self) -> None:
        self._turns: OrderedDict[int, asyncio.Event] = OrderedDict()  # by call id

    def join(self, call: OpenCall) -> None:
        self._turns[call.id] = asyncio.Event()
        self._call_first()

    async def pass_through(self, call: OpenCall) -> None:
        """Wait for those ahead of it, and then leave. A call that never ran is not in line."""
        if turn := self._turns.get(call.id):
            await turn.wait()
            self.leave(call)

    def leave(self, call: OpenCall) -> None:
        self._turns.pop(call.id, None)
        self._call_first()

    def _call_first(self) -> None:
        if first := next(iter(self._turns.values()), None):
            first.set()
