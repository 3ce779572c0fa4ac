"""What surrounds the choices of a chat or a completion: the stream or the whole object, usage, errors."""

import hashlib
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec
from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event, Finished, FinishReason, Token
from handrail.core.model import Model
from handrail.core.requests import GenerationRequest
from handrail.core.version import __version__
from handrail.protocols.generation.names import Selection
from handrail.protocols.generation.replies import CollectedReply, Numbered, collect, merge, repeat
from handrail.protocols.http import KEEP_ALIVE_S, EventStream, Json, json_response, printable, status_of
from handrail.protocols.openai.options import Options


class Choice(Protocol):
    """Writes one reply, by one of its two methods."""

    def whole(self, reply: CollectedReply) -> Json: ...

    def piece(self, event: Event) -> Json | None:
        """What to stream now, if anything."""


@dataclass(frozen=True, slots=True)
class Style:
    id_prefix: str
    whole_object: str
    piece_object: str
    new_choice: Callable[[GenerationRequest], Choice]


async def answer(
    selection: Selection, prompts: Sequence[GenerationRequest], options: Options, style: Style
) -> Response:
    generations = [copy for prompt in prompts for copy in repeat(prompt, options.n)]
    writers = list(map(style.new_choice, generations))
    head = {
        "id": f"{style.id_prefix}-{uuid.uuid4().hex}",
        "object": style.piece_object if options.stream else style.whole_object,
        "created": int(time.time()),
        "model": selection.name,
    }
    if options.stream:
        events = merge(selection.model, generations, accept_within_s=KEEP_ALIVE_S)
        first = await anext(events)  # or the error that decides the status
        head["system_fingerprint"] = _fingerprint(selection.model)
        return EventStream(_stream(head, writers, options, first, events), events, keep_alive=True)
    replies = await collect(selection.model, generations)
    head["system_fingerprint"] = _fingerprint(selection.model)
    choices = [{"index": index, **writers[index].whole(reply)} for index, reply in enumerate(replies)]
    usage = _usage([reply.finished for reply in replies], options.n)
    return json_response({**head, "choices": choices, "usage": usage})


def finish_reason(finished: Finished) -> str:
    return "length" if finished.reason is FinishReason.LENGTH else "stop"


def spelling(token: Token) -> str:
    """Bytes that are only part of a character are escaped, which keeps such tokens distinct."""
    return token.text if token.special else bytes(token.utf8).decode(errors="backslashreplace")


def render_error(error: HandrailError) -> Response:
    status = 429 if error.code is ErrorCode.OVERLOADED else status_of(error)
    return json_response(describe_error(error), status)


def _fingerprint(model: Model) -> str:
    """Changes with what else than the request and the checkpoint may change a reply, as the load tells."""
    facts = [__version__, *(model.details.get(name) for name in ("weights", "ops", "device"))]
    return f"fp_{hashlib.sha256(repr(facts).encode()).hexdigest()[:10]}"


async def _stream(
    head: Json,
    writers: Sequence[Choice],
    options: Options,
    first: Numbered,
    rest: AsyncGenerator[Numbered, None],
) -> AsyncGenerator[bytes, None]:
    endings: dict[int, Finished] = {}
    arrival: Numbered | None = first
    try:
        while arrival is not None:
            index, event = arrival
            if (piece := writers[index].piece(event)) is not None:
                yield msgspec.json.encode({**head, "choices": [{"index": index, **piece}]})
            if isinstance(event, Finished):
                endings[index] = event
            arrival = await anext(rest, None)
        if options.stream_options and options.stream_options.include_usage:
            usage = _usage([endings[index] for index in sorted(endings)], options.n)
            yield msgspec.json.encode({**head, "choices": [], "usage": usage})
    except HandrailError as error:
        yield msgspec.json.encode(describe_error(error))
    yield b"[DONE]"


def _usage(endings: Sequence[Finished], per_prompt: int) -> Json:
    """A prompt counts once, and as cached only so far as none of its replies had to compute it."""
    groups = [endings[start : start + per_prompt] for start in range(0, len(endings), per_prompt)]
    prompt_tokens = sum(group[0].prompt_tokens for group in groups)
    cached_tokens = sum(min(ending.cached_tokens for ending in group) for group in groups)
    completion_tokens = sum(ending.generated_tokens for ending in endings)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def describe_error(error: HandrailError) -> Json:
    kind = "invalid_request_error" if status_of(error) < 500 else "server_error"
    # LiteLLM goes by these words, and not by the code.
    opening = "The prompt is too long. " if error.code is ErrorCode.TOO_LONG else ""
    message = opening + printable(error.message)
    return {"error": {"message": message, "type": kind, "param": None, "code": error.code.value}}
