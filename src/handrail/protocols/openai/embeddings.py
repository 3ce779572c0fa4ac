"""`/v1/embeddings`."""

from typing import Literal

from starlette.responses import Response

from handrail.core.events import Embeddings
from handrail.core.model import Catalog
from handrail.core.requests import EmbeddingRequest
from handrail.protocols.generation.fields import convert, interpret, read_object
from handrail.protocols.http import Request, json_response
from handrail.protocols.pipelines.results import encode_vectors
from handrail.protocols.pipelines.roles import EMBEDDER, choose_pipeline
from handrail.protocols.pipelines.texts import (
    Dimensions,
    OneOrMoreTexts,
    Truncatable,
    ask_encoder,
    mark_truncated,
    read_inputs,
    refuse_token_ids,
)


class EmbeddingBody(Truncatable):
    input: OneOrMoreTexts
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Dimensions | None = None
    prompt_name: str | None = None
    user: str | None = None  # names the caller, and asks for nothing


async def answer_embeddings(catalog: Catalog, request: Request) -> Response:
    data = await read_object(request)
    refuse_token_ids(data, "input")
    body = await interpret(data, lambda: convert(data, EmbeddingBody))
    model = choose_pipeline(catalog, request, EMBEDDER, body.model)
    texts, truncation = read_inputs(body.input, "input"), body.read_truncation(by_default=False)
    call = EmbeddingRequest(texts, body.dimensions, truncation, body.prompt_name)
    result = await ask_encoder(model, call, Embeddings)
    vectors = await encode_vectors(result, as_base64=body.encoding_format == "base64")
    document = {
        "object": "list",
        "model": model.info.name,
        "data": [{"object": "embedding", "index": i, "embedding": one} for i, one in enumerate(vectors)],
        "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
    }
    return mark_truncated(json_response(document), result.truncated)
