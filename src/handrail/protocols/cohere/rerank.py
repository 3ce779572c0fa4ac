"""`/v1/rerank`, `/v2/rerank` and `/rerank`. One answer has what Cohere's, Jina's and vLLM's clients read."""

import uuid
from functools import partial
from typing import Annotated

from msgspec import Meta
from starlette.responses import Response

from handrail.core.errors import HandrailError
from handrail.core.events import Scores
from handrail.core.model import Catalog
from handrail.core.requests import RankRequest
from handrail.protocols.generation.fields import (
    NonEmpty,
    Strict,
    convert,
    drop_defaults,
    either,
    interpret,
    read_object,
)
from handrail.protocols.generation.names import with_model_prefix
from handrail.protocols.hf import tei
from handrail.protocols.http import Json, Request, Route, deferred, json_response
from handrail.protocols.openai.answers import render_error
from handrail.protocols.pipelines.results import best_first, read_scores
from handrail.protocols.pipelines.roles import RERANKER, choose_pipeline
from handrail.protocols.pipelines.texts import TEXT_COUNT, CutLength, Truncatable, ask_encoder, mark_truncated

_IDLE_OPTIONS: dict[str, object] = {"rank_fields": ["text"], "max_chunks_per_doc": 1, "priority": 0}


class RerankDocument(Strict, forbid_unknown_fields=False):
    """Cohere too ranks by the text alone, unless `rank_fields` names others."""

    text: str


class RerankBody(Truncatable):
    query: NonEmpty
    documents: Annotated[list[str | RerankDocument], TEXT_COUNT]
    model: str | None = None
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0: all
    return_documents: bool = True
    max_tokens_per_doc: CutLength | None = None
    truncation: bool | None = None  # Jina's `truncate`
    use_activation: bool = True  # vLLM's; false gives logits
    user: str | None = None  # names the caller, and asks for nothing


def rerank_routes(catalog: Catalog) -> list[Route]:
    async def rerank(request: Request) -> Response:
        return await _answer(catalog, request, await read_object(request))

    shared = deferred(partial(_answer_either, catalog))
    return [
        *(Route(path, shared, ("POST",), tei.render_error) for path in with_model_prefix("/rerank")),
        *(
            Route(path, deferred(rerank), ("POST",), render_error)
            for path in (*with_model_prefix("/v1/rerank"), *with_model_prefix("/v2/rerank"))
        ),
    ]


async def _answer_either(catalog: Catalog, request: Request) -> Response:
    """vLLM and TEI both have `/rerank`, and the body tells which is meant."""
    if "documents" not in (data := await read_object(request)):
        return await tei.rerank(catalog, request, data)
    try:
        return await _answer(catalog, request, data)
    except HandrailError as error:
        return render_error(error)


async def _answer(catalog: Catalog, request: Request, data: Json) -> Response:
    body = await interpret(data, lambda: convert(drop_defaults(data, _IDLE_OPTIONS), RerankBody))
    body.truncate = either(body.truncate, body.truncation, "'truncate' and 'truncation'")
    model = choose_pipeline(catalog, request, RERANKER, body.model)
    texts = tuple(one if isinstance(one, str) else one.text for one in body.documents)
    truncation = body.read_truncation(by_default=True)
    call = RankRequest(body.query, texts, truncation, not body.use_activation, body.max_tokens_per_doc)
    result = await ask_encoder(model, call, Scores)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in best_first(read_scores(result))[: body.top_n or None]
    ]
    document = {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": model.info.name,
        "results": results,
        "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
        "meta": {"tokens": {"input_tokens": result.prompt_tokens}},
    }
    return mark_truncated(json_response(document), result.truncated)
