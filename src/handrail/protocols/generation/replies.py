"""Runs the generations of one request together. They start, fail and are cancelled as one."""

import asyncio
import uuid
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Accepted, Event, Finished, Text, Token
from handrail.core.model import Model
from handrail.core.requests import GenerationRequest, RequestGroup
from handrail.core.streams import stream

Numbered = tuple[int, Event]  # with the position of its generation


class UnfinishedError(HandrailError):
    def __init__(self) -> None:
        super().__init__("The generation ended without finishing.", ErrorCode.INTERNAL)


@dataclass(frozen=True, slots=True)
class CollectedReply:
    events: list[Event]
    finished: Finished

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Text))

    @property
    def tokens(self) -> list[Token]:
        return [event for event in self.events if isinstance(event, Token)]


def repeat(generation: GenerationRequest, count: int) -> list[GenerationRequest]:
    """Copies whose seeds count up from the one given, and wrap around as 64-bit integers."""
    if count > 1:
        generation = replace(generation, group=RequestGroup(uuid.uuid4().hex, count))
    if (seed := generation.sampling.seed) is None:
        return [generation] * count
    seeds = [(seed + offset + 2**63) % 2**64 - 2**63 for offset in range(count)]
    return [replace(generation, sampling=replace(generation.sampling, seed=seed)) for seed in seeds]


async def merge(
    model: Model, generations: Sequence[GenerationRequest], *, accept_within_s: float | None = None
) -> AsyncGenerator[Numbered, None]:
    """Yields nothing until all are accepted, so that bad input in any still decides the HTTP status.

    After `accept_within_s` they are taken as accepted, so that a stream can begin and be kept alive.
    """
    if len(generations) > 1:
        share = uuid.uuid4().hex
        generations = [replace(generation, share=share) for generation in generations]
    arrivals: asyncio.Queue[Numbered | Exception] = asyncio.Queue(len(generations))
    relays = [asyncio.create_task(_relay(model, 0, generations[0], arrivals))]
    unfinished = len(generations)
    arrival: Numbered | Exception | None
    try:
        for index, generation in enumerate(generations[1:], 1):
            await asyncio.sleep(0)  # each may be megabytes to encode, so other clients get a turn
            relays.append(asyncio.create_task(_relay(model, index, generation, arrivals)))
        held = await _await_acceptance(arrivals, len(generations), accept_within_s)
        accepted = {index: event for index, event in held if isinstance(event, Accepted)}
        for index in range(len(generations)):
            yield index, accepted.get(index, Accepted())
        while unfinished:
            if isinstance(arrival := held.popleft() if held else await arrivals.get(), Exception):
                raise arrival
            unfinished -= isinstance(arrival[1], Finished)
            if not isinstance(arrival[1], Accepted):
                yield arrival
    finally:
        arrival = None  # as in `_await_acceptance`
        for relay in relays:
            relay.cancel()
        await asyncio.wait(relays)


async def collect(model: Model, generations: Sequence[GenerationRequest]) -> list[CollectedReply]:
    seen: list[list[Event]] = [[] for _ in generations]
    endings: dict[int, Finished] = {}
    async with aclosing(merge(model, generations)) as events:
        async for index, event in events:
            seen[index].append(event)
            if isinstance(event, Finished):
                endings[index] = event
    return [CollectedReply(own, endings[index]) for index, own in enumerate(seen)]


async def _await_acceptance(
    arrivals: asyncio.Queue[Numbered | Exception], unaccepted: int, timeout_s: float | None
) -> deque[Numbered]:
    """Returns what has arrived meanwhile."""
    held: deque[Numbered] = deque()
    arrival = None
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while unaccepted and not isinstance(arrival := await arrivals.get(), Exception):
                unaccepted -= isinstance(arrival[1], Accepted)
                held.append(arrival)
    if isinstance(arrival, Exception):
        try:
            raise arrival
        finally:
            del arrival  # or its traceback would hold it, and the request, in a cycle
    return held


async def _relay(
    model: Model, index: int, generation: GenerationRequest, arrivals: asyncio.Queue[Numbered | Exception]
) -> None:
    try:
        async with aclosing(stream(model, generation)) as events:
            async for event in events:
                await arrivals.put((index, event))
                if isinstance(event, Finished):
                    return
        raise UnfinishedError
    except Exception as error:
        await arrivals.put(error)
