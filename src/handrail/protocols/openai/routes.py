"""`/v1/chat/completions`, streamed and not, and `/v1/models`."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event, Finished, FinishReason, Text
from handrail.core.json_input import parse_json
from handrail.core.model import Catalog, Model, ModelKind
from handrail.protocols.generation import collect
from handrail.protocols.http import EventStream, guarded, json_response, printable, status_of
from handrail.protocols.openai.requests import parse_chat, to_generation

_Json = dict[str, object]

# InferenceClient sends "dummy" when it is given no name, and TGI's documentation has users send "tgi".
_ANY_MODEL = (None, "", "dummy", "tgi")


def openai_routes(catalog: Catalog) -> list[Route]:
    started_at = int(time.time())

    async def list_models(request: Request) -> Response:
        card = {"object": "model", "created": started_at, "owned_by": "handrail"}
        cards = [{"id": model.info.name, **card} for model in _chat_models(catalog)]
        return json_response({"object": "list", "data": cards})

    async def chat(request: Request) -> Response:
        body = parse_chat(parse_json(await request.body()))
        model = _find_model(catalog, body.model)
        events = model.submit(to_generation(body))
        head: _Json = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model.info.name,
        }
        if not body.stream:
            return json_response(_completion(head, *await collect(events)))
        await anext(events)  # Accepted, or the error that decides the status
        with_usage = body.stream_options is not None and body.stream_options.include_usage
        return EventStream(_chunks({**head, "object": "chat.completion.chunk"}, events, with_usage))

    return [
        Route("/v1/models", list_models),
        Route("/v1/chat/completions", guarded(chat, _render_error), methods=["POST"]),
    ]


def _chat_models(catalog: Catalog) -> list[Model]:
    return [model for model in catalog if model.info.kind is ModelKind.ENGINE]


def _find_model(catalog: Catalog, name: str | None) -> Model:
    models = {model.info.name: model for model in _chat_models(catalog)}
    if not models:
        raise HandrailError(
            "No model on this server runs on the engine, so none can chat.", ErrorCode.NOT_FOUND
        )
    # A model is named after the last part of its Hub id, and clients often send the whole id.
    if name and (model := models.get(name.rpartition("/")[2])):
        return model
    if name in _ANY_MODEL:
        return next(iter(models.values()))
    raise HandrailError(
        f"No chat model is named '{name}'; there is: {', '.join(models)}.", ErrorCode.NOT_FOUND
    )


def _completion(head: _Json, text: str, finished: Finished) -> _Json:
    choice = _choice(finished, message={"role": "assistant", "content": text})
    return {**head, "object": "chat.completion", "choices": [choice], "usage": _usage(finished)}


async def _chunks(
    head: _Json, events: AsyncGenerator[Event, None], with_usage: bool
) -> AsyncGenerator[bytes, None]:
    def chunk(finished: Finished | None = None, **delta: str) -> bytes:
        return msgspec.json.encode({**head, "choices": [_choice(finished, delta=delta)]})

    try:
        async with aclosing(events):
            yield chunk(role="assistant", content="")
            async for event in events:
                if isinstance(event, Text):
                    yield chunk(content=event.text)
                elif isinstance(event, Finished):
                    yield chunk(event)
                    if with_usage:
                        yield msgspec.json.encode({**head, "choices": [], "usage": _usage(event)})
    except HandrailError as error:
        yield msgspec.json.encode(_error(error))
    yield b"[DONE]"


def _choice(finished: Finished | None, **content: object) -> _Json:
    reason = finished and ("length" if finished.reason is FinishReason.LENGTH else "stop")
    return {"index": 0, **content, "logprobs": None, "finish_reason": reason}


def _usage(finished: Finished) -> _Json:
    return {
        "prompt_tokens": finished.prompt_tokens,
        "completion_tokens": finished.generated_tokens,
        "total_tokens": finished.prompt_tokens + finished.generated_tokens,
    }


def _error(error: HandrailError) -> _Json:
    kind = "invalid_request_error" if status_of(error) < 500 else "server_error"
    return {
        "error": {"message": printable(error.message), "type": kind, "param": None, "code": error.code.value}
    }


def _render_error(error: HandrailError) -> Response:
    return json_response(_error(error), status_of(error))
