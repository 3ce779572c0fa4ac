"""Sends what a generator yields, and closes the generator however its call ends."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing

from handrail.core.events import HandlerItem
from handrail.core.runtime import Call
from handrail.worker.runtimes.handler.errors import report_returned_error
from handrail.worker.runtimes.handler.results import render_json

_CANCEL_POLL_S = 0.05


def send_stream(generator: Generator[object, None, object], call: Call) -> None:
    with closing(generator):
        for item in generator:
            _send(item, call)
            if call.cancelled:
                return


async def send_async_stream(generator: AsyncGenerator[object, None], call: Call) -> None:
    """A client that leaves also interrupts a generator that is waiting, and may never yield again."""
    sending = asyncio.ensure_future(_send_all(generator, call))
    while not (sending.done() or call.cancelled):
        await asyncio.wait([sending], timeout=_CANCEL_POLL_S)
    interrupted = sending.cancel()
    await asyncio.wait([sending])
    if not (interrupted and sending.cancelled()):
        sending.result()


async def _send_all(generator: AsyncGenerator[object, None], call: Call) -> None:
    # One task for every step: timeouts and context variables that span a yield depend on that.
    async with aclosing(generator):
        async for item in generator:
            _send(item, call)
            if call.cancelled:
                return


def _send(item: object, call: Call) -> None:
    call.send(HandlerItem(render_json(item), report_returned_error(item, call)))
