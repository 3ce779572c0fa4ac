"""`/tokenize` and `/chat_tokenize`: the prompt that the same body would be generated from."""

from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Tokenized
from handrail.core.model import Model
from handrail.core.requests import TokenizeRequest
from handrail.core.streams import ask
from handrail.inputs.generation import media_of
from handrail.protocols.generation.fields import interpret
from handrail.protocols.generation.names import select
from handrail.protocols.hf.tgi.requests import parse_text
from handrail.protocols.http import Json, json_response
from handrail.protocols.offload import offload
from handrail.protocols.openai.chat import chat_generation, parse_chat

_TOKEN_BYTES = 50  # of JSON, roughly


async def tokenize(model: Model, data: Json) -> Response:
    generation = await interpret(data, lambda: parse_text(model, data).generation)
    tokenized = await ask(model, TokenizeRequest(generation), Tokenized)
    return json_response(await offload(_TOKEN_BYTES * len(tokenized.ids), _tokens, tokenized))


async def chat_tokenize(model: Model, data: Json) -> Response:
    body = await interpret(data, lambda: parse_chat(data))
    generation = await interpret(data, lambda: chat_generation(body, select([model], body.model).adapter))
    if media_of(generation):
        raise HandrailError("Only a chat with no images or videos can be tokenized.", ErrorCode.UNSUPPORTED)
    tokenized = await ask(model, TokenizeRequest(generation), Tokenized)
    tokens = await offload(_TOKEN_BYTES * len(tokenized.ids), _tokens, tokenized)
    return json_response({"tokenize_response": tokens, "templated_text": tokenized.text})


def _tokens(tokenized: Tokenized) -> list[Json]:
    return [
        {"id": token, "text": tokenized.text[start:stop], "start": start, "stop": stop}
        for token, start, stop in zip(tokenized.ids, tokenized.starts, tokenized.stops, strict=True)
    ]
