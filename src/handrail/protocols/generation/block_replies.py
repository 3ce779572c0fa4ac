"""Answers in a protocol whose reply is a list of blocks, each of which a stream opens, fills and closes."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from typing import Protocol

import msgspec
from starlette.responses import Response

from handrail.core.errors import HandrailError
from handrail.core.events import Accepted, Event, Finished, FinishReason, Tokenized
from handrail.core.model import Model
from handrail.core.requests import GenerationRequest, TokenizeRequest
from handrail.core.streams import ask
from handrail.inputs.generation import media_of
from handrail.protocols.generation.blocks import ReplyBlock, extend
from handrail.protocols.generation.replies import Numbered, merge
from handrail.protocols.http import KEEP_ALIVE_S, EventStream, Json, NamedEvent, json_response


class BlockWriter(Protocol):
    """Each method gives the stream's events, which are encoded before the next is asked for."""

    @property
    def document(self) -> Json:
        """The whole answer, after `end`."""

    def begin(self, prompt_tokens: int) -> Iterator[Json]: ...

    def open(self, block: ReplyBlock) -> Iterator[Json]: ...

    def add(self, block: ReplyBlock, piece: str) -> Iterator[Json]: ...

    def close(self, block: ReplyBlock, *, is_cut: bool) -> Iterator[Json]: ...

    def end(self, blocks: Sequence[ReplyBlock], finished: Finished) -> Iterator[Json]: ...

    def fail(self, error: HandrailError) -> Iterator[Json]:
        """Once a stream has begun."""


async def answer_in_blocks(
    model: Model, generation: GenerationRequest, writer: BlockWriter, *, streams: bool
) -> Response:
    events = merge(model, [generation], accept_within_s=KEEP_ALIVE_S if streams else None)
    if streams:
        first = await anext(events)  # or the error that decides the status
        return EventStream(_stream(writer, first, events), events, keep_alive=True)
    blocks: list[ReplyBlock] = []
    async with aclosing(events):
        async for _, event in events:
            list(_write(writer, blocks, event))
    return json_response(writer.document)


async def count_prompt_tokens(model: Model, generation: GenerationRequest) -> int:
    if not media_of(generation):
        return len((await ask(model, TokenizeRequest(generation), Tokenized)).ids)
    # Only preparing a picture tells its tokens, so the generation is begun and then cancelled.
    async with aclosing(merge(model, [generation])) as events:
        _, accepted = await anext(events)
    assert isinstance(accepted, Accepted)
    return accepted.prompt_tokens


async def _stream(
    writer: BlockWriter, first: Numbered, rest: AsyncGenerator[Numbered, None]
) -> AsyncGenerator[NamedEvent, None]:
    blocks: list[ReplyBlock] = []
    arrival: Numbered | None = first
    try:
        while arrival is not None:
            for written in _write(writer, blocks, arrival[1]):
                yield _name(written)
            arrival = await anext(rest, None)
    except HandrailError as error:
        for written in writer.fail(error):
            yield _name(written)


def _write(writer: BlockWriter, blocks: list[ReplyBlock], event: Event) -> Iterator[Json]:
    if isinstance(event, Accepted):
        yield from writer.begin(event.prompt_tokens)
    elif isinstance(event, Finished):
        if blocks:
            yield from writer.close(blocks[-1], is_cut=event.reason is FinishReason.LENGTH)
        yield from writer.end(blocks, event)
    elif block := extend(blocks, event):
        if len(block.pieces) == 1:
            if block.index:
                yield from writer.close(blocks[-2], is_cut=False)
            yield from writer.open(block)
        yield from writer.add(block, block.pieces[-1])


def _name(written: Json) -> NamedEvent:
    return NamedEvent(written["type"].encode(), msgspec.json.encode(written))
