"""`/v1/messages` and its count of tokens, for all checkpoints, and under `/models/NAME` for one."""

from typing import TypeVar

from starlette.responses import Response

from handrail.core.model import Catalog
from handrail.core.requests import GenerationRequest
from handrail.protocols.anthropic.body import CountTokensBody, MessageBody, message_generation, parse_message
from handrail.protocols.anthropic.errors import render_error
from handrail.protocols.anthropic.writer import MessageEventWriter
from handrail.protocols.generation.block_replies import answer_in_blocks, count_prompt_tokens
from handrail.protocols.generation.fields import interpret, read_object
from handrail.protocols.generation.names import Selection, checkpoints_for, select, with_model_prefix
from handrail.protocols.http import Request, Route, deferred, json_response

_Body = TypeVar("_Body", bound=CountTokensBody)


def anthropic_routes(catalog: Catalog) -> list[Route]:
    async def read(request: Request, shape: type[_Body]) -> tuple[_Body, Selection, GenerationRequest]:
        models, data = checkpoints_for(catalog, request), await read_object(request)
        body = await interpret(data, lambda: parse_message(data, shape))
        selection = select(models, body.model)
        return body, selection, await interpret(data, lambda: message_generation(body, selection.adapter))

    async def create(request: Request) -> Response:
        body, selection, generation = await read(request, MessageBody)
        writer = MessageEventWriter(body, selection.name)
        return await answer_in_blocks(selection.model, generation, writer, streams=body.stream)

    async def count(request: Request) -> Response:
        _, selection, generation = await read(request, CountTokensBody)
        return json_response({"input_tokens": await count_prompt_tokens(selection.model, generation)})

    return [
        Route(path, deferred(endpoint), ("POST",), render_error)
        for root, endpoint in (("/v1/messages", create), ("/v1/messages/count_tokens", count))
        for path in with_model_prefix(root)
    ]
