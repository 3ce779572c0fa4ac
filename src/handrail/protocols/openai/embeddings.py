"""`/v1/embeddings`."""

import base64
import struct
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Embeddings
from handrail.core.limits import MAX_PIPELINE_CHARACTERS, MAX_PIPELINE_TEXTS
from handrail.core.model import EMBEDDING_TASKS, Catalog, Model
from handrail.core.requests import EmbeddingRequest
from handrail.core.streams import ask
from handrail.protocols.generation.fields import NonEmpty, Strict, convert, interpret, read_object
from handrail.protocols.generation.names import addressed_model, select
from handrail.protocols.http import Request, json_response
from handrail.protocols.offload import offload


class EmbeddingBody(Strict):
    input: NonEmpty | Annotated[list[NonEmpty], Meta(min_length=1, max_length=MAX_PIPELINE_TEXTS)]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    user: str | None = None  # names the caller, and asks for nothing


def embeds(model: Model) -> bool:
    return model.info.task in EMBEDDING_TASKS


async def answer_embeddings(catalog: Catalog, request: Request) -> Response:
    data = await read_object(request)
    _refuse_token_ids(data.get("input"))
    body = await interpret(data, lambda: convert(data, EmbeddingBody))
    model = _choose([addressed_model(catalog, request)] if "name" in request.path_params else catalog, body)
    texts = (body.input,) if isinstance(body.input, str) else tuple(body.input)
    if (count := sum(map(len, texts))) > MAX_PIPELINE_CHARACTERS:
        message = f"'input' has {count:,} characters; the limit is {MAX_PIPELINE_CHARACTERS:,}."
        raise HandrailError(message, ErrorCode.TOO_LARGE)
    result = await ask(model, EmbeddingRequest(texts, body.dimensions), Embeddings)
    vectors = await offload(len(result.vectors), _encode_vectors, result, body.encoding_format == "base64")
    return json_response(
        {
            "object": "list",
            "model": model.info.name,
            "data": [{"object": "embedding", "index": i, "embedding": one} for i, one in enumerate(vectors)],
            "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
        }
    )


def _encode_vectors(result: Embeddings, as_text: bool) -> list[msgspec.Raw]:
    floats = struct.Struct(f"<{result.dimensions}f")
    rows = (result.vectors[at : at + floats.size] for at in range(0, len(result.vectors), floats.size))
    vectors = (base64.b64encode(row).decode() if as_text else floats.unpack(row) for row in rows)
    return [msgspec.Raw(msgspec.json.encode(vector)) for vector in vectors]


def _refuse_token_ids(value: Any) -> None:
    """Clients that send them have used OpenAI's tokenizer, whose ids mean other words here."""
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise HandrailError("'input' must be text, not token ids.", ErrorCode.UNSUPPORTED)


def _choose(models: Iterable[Model], body: EmbeddingBody) -> Model:
    remedy = "serve an encoder with --task sentence-embeddings"
    for model in models:
        if model.info.name == body.model and not embeds(model):
            raise HandrailError(f"'{body.model}' is not an embedding model; {remedy}.")
    if not (offered := list(filter(embeds, models))):
        raise HandrailError(f"There is no embedding model here; {remedy}.", ErrorCode.NOT_FOUND)
    return select(offered, body.model).model
