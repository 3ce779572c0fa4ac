"""`/openapi.json`: the routes that a server has, and the types that their bodies are read into."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
from starlette.responses import Response

from handrail.core.version import __version__
from handrail.protocols.anthropic.body import CountTokensBody, MessageBody
from handrail.protocols.cohere.rerank import RerankBody
from handrail.protocols.hf.tei import TeiEmbedBody, TeiRerankBody
from handrail.protocols.hf.tgi.requests import TgiBody
from handrail.protocols.hf.tgi.vertex import VertexBody
from handrail.protocols.http import Json, PlainResponse, Request, Route, deferred
from handrail.protocols.kserve.bodies import InferBody
from handrail.protocols.kserve.routes import RegionBody
from handrail.protocols.openai.audio import TranscriptionForm
from handrail.protocols.openai.chat import ChatBody
from handrail.protocols.openai.completions import CompletionBody
from handrail.protocols.openai.embeddings import EmbeddingBody
from handrail.protocols.openai.models import LoadAdapterBody, UnloadAdapterBody
from handrail.protocols.openai.responses.body import ResponseBody
from handrail.protocols.openai.responses.items import ItemReference, MessageItem
from handrail.server.admission import is_open

_JSON, _EVENTS, _ANY = "application/json", "text/event-stream", "*/*"
_PARAMETER = re.compile(r"\{(\w+)(?::\w+)?\}")
_ONE_MODEL = re.compile(r"^/models/\{name\}|/versions/\{version\}")
# The playground's own, and Triton's extensions that are there only to be refused.
_UNLISTED = re.compile(r"^/ui\b|cudasharedmemory/|/trace/setting$|^/v2/logging$")


class _Operation(NamedTuple):
    summary: str
    body: Any = None  # a type; Any where the model decides
    answers: tuple[str, ...] = (_JSON,)


_PREDICT = _Operation("Call a handler, a pipeline or a checkpoint", Any, (_ANY,))
_HEALTH = _Operation("Whether models can answer", answers=("text/plain",))
_REGIONS = "/v2/systemsharedmemory"
_MAY_STREAM = (_JSON, _EVENTS)
_SPEECH = (*_MAY_STREAM, "text/plain", "text/vtt")

# By the method and the path, less its prefix for one model or version.
OPERATIONS = {
    "POST /v1/chat/completions": _Operation("Answer a chat", ChatBody, _MAY_STREAM),
    "POST /v1/completions": _Operation("Continue a text", CompletionBody, _MAY_STREAM),
    "POST /v1/responses": _Operation("Create a response", ResponseBody, _MAY_STREAM),
    "POST /v1/responses/input_tokens": _Operation("Count a response's input tokens", ResponseBody),
    "GET /v1/responses/{id}": _Operation("Return a stored response"),
    "DELETE /v1/responses/{id}": _Operation("Forget a stored response"),
    "POST /v1/embeddings": _Operation("Embed texts", EmbeddingBody),
    "POST /v1/audio/transcriptions": _Operation("Transcribe speech", TranscriptionForm, _SPEECH),
    "POST /v1/audio/translations": _Operation("Translate speech into English", TranscriptionForm, _SPEECH),
    **dict.fromkeys(("POST /v1/rerank", "POST /v2/rerank"), _Operation("Rank documents", RerankBody)),
    "POST /rerank": _Operation("Rank texts, in TEI's protocol; also takes /v1/rerank's body", TeiRerankBody),
    "POST /embed": _Operation("Embed texts, in TEI's protocol", TeiEmbedBody),
    "GET /v1/models": _Operation("List models and adapters"),
    "GET /v1/models/{id}": _Operation("Describe a model or an adapter"),
    "POST /v1/load_lora_adapter": _Operation("Load an adapter", LoadAdapterBody),
    "POST /v1/unload_lora_adapter": _Operation("Unload an adapter", UnloadAdapterBody),
    "POST /v1/messages": _Operation("Answer a chat, in Anthropic's protocol", MessageBody, _MAY_STREAM),
    "POST /v1/messages/count_tokens": _Operation("Count a message's input tokens", CountTokensBody),
    **dict.fromkeys(("POST /", "POST /predict", "POST /invocations"), _PREDICT),
    "POST /generate": _Operation("Continue a text, in TGI's protocol", TgiBody),
    "POST /generate_stream": _Operation("Stream a text's tokens, in TGI's protocol", TgiBody, (_EVENTS,)),
    "POST /tokenize": _Operation("Split a text into tokens", TgiBody),
    "POST /chat_tokenize": _Operation("Render a chat and split it into tokens", ChatBody),
    "POST /vertex": _Operation("Answer several texts or chats", VertexBody),
    **dict.fromkeys(("GET /", "GET /health", "GET /ping"), _HEALTH),
    "GET /info": _Operation("A model's name and limits"),
    "GET /metrics": _Operation("Metrics for Prometheus", answers=("text/plain",)),
    "GET /admin/models": _Operation("List every model with its state"),
    "PUT /admin/models/{name}": _Operation("Add or replace a model", Json),
    "DELETE /admin/models/{name}": _Operation("Remove a model"),
    "POST /admin/models/{name}/unload": _Operation("Unload a model until its next request"),
    "POST /admin/models/{name}/load": _Operation("Load an idle model"),
    "GET /v2": _Operation("The server's metadata"),
    "GET /v2/health/live": _Operation("Whether the server is alive", answers=()),
    "GET /v2/health/ready": _Operation("Whether the server is ready", answers=()),
    "GET /v2/models/stats": _Operation("Every model's statistics"),
    "GET /v2/models/{name}": _Operation("A model's metadata"),
    "GET /v2/models/{name}/ready": _Operation("Whether a model is ready", answers=()),
    "GET /v2/models/{name}/config": _Operation("A model's Triton config"),
    "GET /v2/models/{name}/stats": _Operation("A model's statistics"),
    "POST /v2/models/{name}/infer": _Operation("Run a model on tensors", InferBody),
    "POST /v2/models/{name}/generate": _Operation("Run a model on named values", Json),
    "POST /v2/models/{name}/generate_stream": _Operation("Stream a model's responses", Json, (_EVENTS,)),
    f"POST {_REGIONS}/region/{{region}}/register": _Operation("Register shared memory", RegionBody, ()),
    f"POST {_REGIONS}/region/{{region}}/unregister": _Operation("Unregister a region", answers=()),
    f"POST {_REGIONS}/unregister": _Operation("Unregister every region of shared memory", answers=()),
    f"GET {_REGIONS}/region/{{region}}/status": _Operation("Describe a region"),
    f"GET {_REGIONS}/status": _Operation("List the regions of shared memory"),
    "POST /v2/repository/index": _Operation("List the repository's models"),
    "POST /v2/repository/models/{name}/load": _Operation("Load or reload a model", answers=()),
    "POST /v2/repository/models/{name}/unload": _Operation("Unload a model", answers=()),
}


def openapi_route(routes: Sequence[Route]) -> Route:
    encode = cache(lambda: msgspec.json.encode(_describe(routes)))

    async def send(request: Request) -> Response:
        return PlainResponse(encode(), _JSON.encode())

    return Route("/openapi.json", deferred(send))


def _describe(routes: Sequence[Route]) -> Json:
    schema_of, components = _make_schemas()
    paths: dict[str, Json] = {}
    for route in routes:
        if not _UNLISTED.search(path := _PARAMETER.sub(r"{\1}", route.path)):
            for method in route.methods:
                paths.setdefault(path, {})[method.lower()] = _operation(method, path, schema_of)
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Handrail", "version": __version__},
        "security": [{}, *({name: []} for name in keys)],  # a server may ask for none
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": keys},
    }


def _operation(method: str, path: str, schema_of: dict[Any, Json]) -> Json:
    known = OPERATIONS.get(f"{method} {_ONE_MODEL.sub('', path) or '/'}", _Operation(""))
    described: Json = {
        "summary": known.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(path)
        ],
        "responses": {
            "200": {"description": "The answer", "content": {kind: {} for kind in known.answers}},
            "default": {"description": "An error, in the protocol's own shape", "content": {_JSON: {}}},
        },
    }
    if known.body:
        others: Json = {_ANY: {}} if known.body is Any else {}
        kind = "multipart/form-data" if known.body is TranscriptionForm else _JSON
        content = {kind: {"schema": schema_of[known.body]}, **others}
        described["requestBody"] = {"required": True, "content": content}
    return described | {"security": []} if is_open(method, path) else described


def _make_schemas() -> tuple[dict[Any, Json], Json]:
    """For each type of body, and the named ones that they refer to."""
    types = list(dict.fromkeys(operation.body for operation in OPERATIONS.values()))
    schemas, named = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    for typeless in (MessageItem, ItemReference):
        named[typeless.__name__]["required"].remove("type")
    # Two spellings are Python's alone: a private name, and the end of a text in a pattern.
    text = msgspec.json.encode({name.lstrip("_"): schema for name, schema in named.items()})
    text = text.replace(b"#/components/schemas/_", b"#/components/schemas/").replace(rb'\\Z"', b'$"')
    return dict(zip(types, schemas, strict=True)), msgspec.json.decode(text)
