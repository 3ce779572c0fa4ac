"""The routes under `/v1`, for all checkpoints, and under `/models/NAME/v1` for one."""

from functools import partial

from starlette.responses import Response

from handrail.core.model import Catalog
from handrail.protocols.generation.fields import read_object
from handrail.protocols.generation.names import checkpoints_for, with_model_prefix
from handrail.protocols.http import AsyncEndpoint, Request, Route, deferred
from handrail.protocols.openai.answers import render_error
from handrail.protocols.openai.audio import answer_audio
from handrail.protocols.openai.chat import answer_chat
from handrail.protocols.openai.completions import answer_completion
from handrail.protocols.openai.embeddings import answer_embeddings
from handrail.protocols.openai.models import ModelEndpoints
from handrail.protocols.openai.responses.endpoints import ResponseEndpoints


def openai_routes(catalog: Catalog) -> list[Route]:
    async def chat(request: Request) -> Response:
        return await answer_chat(checkpoints_for(catalog, request), await read_object(request))

    async def complete(request: Request) -> Response:
        return await answer_completion(checkpoints_for(catalog, request), await read_object(request))

    models, responses = ModelEndpoints(catalog), ResponseEndpoints(catalog)
    audio = partial(answer_audio, catalog)
    table: list[tuple[str, tuple[str, ...], AsyncEndpoint]] = [
        ("POST", with_model_prefix("/v1/chat/completions"), chat),
        ("POST", with_model_prefix("/v1/completions"), complete),
        ("POST", with_model_prefix("/v1/responses"), responses.create),
        ("POST", with_model_prefix("/v1/responses/input_tokens"), responses.count),
        ("GET", with_model_prefix("/v1/responses/{id}"), responses.retrieve),
        ("DELETE", with_model_prefix("/v1/responses/{id}"), responses.delete),
        ("POST", with_model_prefix("/v1/embeddings"), partial(answer_embeddings, catalog)),
        ("POST", with_model_prefix("/v1/audio/transcriptions"), partial(audio, translate=False)),
        ("POST", with_model_prefix("/v1/audio/translations"), partial(audio, translate=True)),
        ("GET", with_model_prefix("/v1/models"), models.list_all),
        ("GET", ("/v1/models/{id:path}",), models.describe),
        ("POST", ("/v1/load_lora_adapter",), models.load_adapter),
        ("POST", ("/v1/unload_lora_adapter",), models.unload_adapter),
    ]
    return [
        Route(path, deferred(endpoint), (method,), render_error)
        for method, paths, endpoint in table
        for path in paths
    ]
