"""`preserve_ordering`: responses leave in the order that their requests went to the instances."""

import asyncio
from collections import OrderedDict

from handrail.core.errors import HandrailError
from handrail.core.events import Event
from handrail.supervisor.calls import OpenCall


class ResponseLine:
    def __init__(self) -> None:
        self._turns: OrderedDict[int, asyncio.Event] = OrderedDict()  # by call id

    def join(self, call: OpenCall) -> None:
        self._turns[call.id] = asyncio.Event()
        self._call_first()

    async def next_event(self, call: OpenCall) -> Event | None:
        """Its response or its error, once those ahead have left. A call that never ran is not in line."""
        try:
            event = await call.next_event()
        except HandrailError:
            await self._pass_through(call)
            raise
        await self._pass_through(call)
        return event

    def leave(self, call: OpenCall) -> None:
        self._turns.pop(call.id, None)
        self._call_first()

    async def _pass_through(self, call: OpenCall) -> None:
        if turn := self._turns.get(call.id):
            await turn.wait()
            self.leave(call)

    def _call_first(self) -> None:
        if first := next(iter(self._turns.values()), None):
            first.set()
