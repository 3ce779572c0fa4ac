"""`/vertex`: several texts or chats, each answered by a string."""

from typing import Annotated

from msgspec import Meta
from starlette.responses import Response

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_GENERATIONS
from handrail.core.model import Model
from handrail.core.requests import GenerationRequest
from handrail.protocols.generation.fields import Strict, convert, interpret
from handrail.protocols.generation.names import select
from handrail.protocols.generation.replies import collect
from handrail.protocols.hf.parameters import generated_text
from handrail.protocols.hf.tgi.requests import parse_text
from handrail.protocols.http import Json, json_response
from handrail.protocols.openai.chat import chat_generation, parse_chat


class VertexBody(Strict):
    instances: Annotated[list[Json], Meta(min_length=1, max_length=MAX_GENERATIONS)]


async def predict_instances(model: Model, data: Json) -> Response:
    generations = await interpret(
        data, lambda: [_generation(model, one) for one in convert(data, VertexBody).instances]
    )
    predictions = [
        generated_text(reply) if isinstance(generation.prompt, str) else reply.text
        for generation, reply in zip(generations, await collect(model, generations), strict=True)
    ]
    return json_response({"predictions": predictions})


def _generation(model: Model, instance: Json) -> GenerationRequest:
    if "messages" in instance:
        body = parse_chat(instance)
        generation = chat_generation(body, select([model], body.model).adapter)
        is_plain = body.n == 1 and not body.stream
    else:
        generation, is_plain = parse_text(model, instance).generation, True
    if not is_plain or generation.tools or generation.top_tokens is not None:
        options = "'stream', 'n', 'best_of', 'tools', 'logprobs' or 'details'"
        raise HandrailError(f"An instance is answered by one string, so it cannot have {options}.")
    return generation
