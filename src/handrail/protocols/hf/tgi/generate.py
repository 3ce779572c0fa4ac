"""TGI's answers to a text: whole, or a token at a time."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from statistics import fmean

import msgspec
from starlette.responses import Response

from handrail.core.errors import HandrailError
from handrail.core.events import Event, Finished, FinishReason, PromptScores, Token
from handrail.core.model import Model
from handrail.protocols.generation.fields import interpret
from handrail.protocols.generation.replies import CollectedReply, collect, merge, repeat
from handrail.protocols.hf.parameters import generated_text
from handrail.protocols.hf.tgi.errors import describe_error
from handrail.protocols.hf.tgi.requests import TextRequest, parse_text
from handrail.protocols.http import EventStream, Json, json_response

_FINISH_REASONS = {
    FinishReason.EOS: "eos_token",
    FinishReason.LENGTH: "length",
    FinishReason.STOP_STRING: "stop_sequence",
}


async def generate(model: Model, data: Json, *, at_root: bool = False) -> Response:
    """On `POST /`, TGI repeats the prompt by default and wraps its answer in a list."""
    started_at = time.monotonic()
    request = await interpret(data, lambda: parse_text(model, data, echo=at_root))
    replies = await collect(model, repeat(request.generation, request.best_of))
    best, *others = sorted(replies, key=_mean_logprob, reverse=True)
    answer: Json = {"generated_text": generated_text(best)}
    if request.with_details:
        answer["details"] = _details(best)
        if others:
            sequences = [{"generated_text": generated_text(other), **_details(other)} for other in others]
            answer["details"]["best_of_sequences"] = sequences
    response = json_response([answer] if at_root else answer)
    response.headers.update(_headers(request, best.finished, time.monotonic() - started_at))
    return response


async def generate_stream(model: Model, data: Json, *, at_root: bool = False) -> Response:
    return EventStream(_stream(model, data, at_root), keep_alive=True)


async def _stream(model: Model, data: Json, at_root: bool) -> AsyncGenerator[bytes, None]:
    """The last token's event carries the whole text, so a token waits until the next one or the end."""
    seen: list[Event] = []
    waiting: Json = {}
    count = 0
    try:
        request = await interpret(data, lambda: parse_text(model, data, stream=True, echo=at_root))
        async with aclosing(merge(model, [request.generation])) as events:
            async for _, event in events:
                if isinstance(event, Token):
                    if waiting:
                        yield msgspec.json.encode(waiting)
                    count += 1
                    waiting = _token_event(count, event)
                elif isinstance(event, Finished):
                    yield msgspec.json.encode(waiting | _closing(request, CollectedReply(seen, event)))
                else:
                    seen.append(event)
    except HandrailError as error:
        if waiting:
            yield msgspec.json.encode(waiting)
        yield msgspec.json.encode(describe_error(error))


def _token_event(index: int, token: Token) -> Json:
    top = {"top_tokens": list(map(_token, token.alternatives))} if token.alternatives else {}
    return {"index": index, "token": _token(token), **top, "generated_text": None, "details": None}


def _closing(request: TextRequest, reply: CollectedReply) -> Json:
    details = {**_ending(reply.finished), "input_length": reply.finished.prompt_tokens}
    return {"generated_text": generated_text(reply), "details": details if request.with_details else None}


def _mean_logprob(reply: CollectedReply) -> float:
    return fmean([token.logprob or 0.0 for token in reply.tokens] or [0.0])


def _details(reply: CollectedReply) -> Json:
    prompt = [token for event in reply.events if isinstance(event, PromptScores) for token in event.tokens]
    top = [list(map(_token, token.alternatives)) for token in reply.tokens]
    return {
        **_ending(reply.finished),
        "prefill": [{"id": token.id, "text": token.text, "logprob": token.logprob} for token in prompt],
        "tokens": list(map(_token, reply.tokens)),
        **({"top_tokens": top} if any(top) else {}),
    }


def _ending(finished: Finished) -> Json:
    return {
        "finish_reason": _FINISH_REASONS[finished.reason],
        "generated_tokens": finished.generated_tokens,
        "seed": finished.seed,
    }


def _token(token: Token) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}


def _headers(request: TextRequest, finished: Finished, total_s: float) -> dict[str, str]:
    """TGI also splits the time into validation, queue and inference, which only the worker could tell."""
    return {
        "x-compute-time": f"{total_s:.6f}",
        "x-total-time": str(round(1000 * total_s)),
        "x-compute-characters": str(request.characters),
        "x-prompt-tokens": str(finished.prompt_tokens),
        "x-generated-tokens": str(finished.generated_tokens),
    }
