"""Text Embeddings Inference's `/embed`, `/rerank` and `/predict`. As there, a long text is cut by default."""

from typing import Annotated

import msgspec
from msgspec import Meta
from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Embeddings, Scores
from handrail.core.limits import MAX_PIPELINE_TEXTS
from handrail.core.model import EMBEDDING_TASKS, SCORING_TASKS, Catalog, Model
from handrail.core.requests import ClassifyRequest, EmbeddingRequest, RankRequest
from handrail.protocols.generation.fields import NonEmpty, convert, interpret, read_object
from handrail.protocols.hf.tgi import errors as tgi_errors
from handrail.protocols.http import Json, Request, json_response
from handrail.protocols.offload import offload
from handrail.protocols.pipelines.results import best_first, encode_vectors, read_scores
from handrail.protocols.pipelines.roles import EMBEDDER, RERANKER, choose_pipeline
from handrail.protocols.pipelines.texts import (
    TEXT_COUNT,
    Dimensions,
    OneOrMoreTexts,
    Truncatable,
    ask_encoder,
    check_characters,
    mark_truncated,
    read_inputs,
    refuse_token_ids,
)

_TextOrPair = Annotated[list[NonEmpty], Meta(min_length=1, max_length=2)]


class TeiEmbedBody(Truncatable):
    inputs: OneOrMoreTexts
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: Dimensions | None = None
    model: str | None = None


class TeiRerankBody(Truncatable):
    query: NonEmpty
    texts: Annotated[list[str], TEXT_COUNT]
    raw_scores: bool = False
    return_text: bool = False
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0: all. TEI lacks it, but LiteLLM sends it
    model: str | None = None


class TeiPredictBody(Truncatable):
    inputs: NonEmpty | Annotated[list[NonEmpty | _TextOrPair], TEXT_COUNT]
    raw_scores: bool = False


def render_error(error: HandrailError) -> Response:
    if error.code is ErrorCode.NOT_FOUND:  # which a server of one model never has to say
        return json_response(tgi_errors.describe_error(error), 404)
    return tgi_errors.render_error(error)


def describe_model(model: Model) -> Json:
    """Its part of `/info`, by which clients choose a route and the size of their batches."""
    if (task := model.info.task) not in EMBEDDING_TASKS + SCORING_TASKS:
        return {}
    kind = "embedding" if task in EMBEDDING_TASKS else "reranker" if task == "text-ranking" else "classifier"
    facts = {"model_type": {kind: {}}, "max_client_batch_size": MAX_PIPELINE_TEXTS, "auto_truncate": True}
    context = model.details.get("context")
    return facts | {"max_input_length": int(context.split()[0])} if context else facts


async def embed(catalog: Catalog, request: Request) -> Response:
    data = await read_object(request)
    refuse_token_ids(data, "inputs")
    body = await interpret(data, lambda: convert(data, TeiEmbedBody))
    model = choose_pipeline(catalog, request, EMBEDDER, body.model)
    texts, truncation = read_inputs(body.inputs, "inputs"), body.read_truncation(by_default=True)
    call = EmbeddingRequest(texts, body.dimensions, truncation, body.prompt_name, body.normalize)
    result = await ask_encoder(model, call, Embeddings)
    return mark_truncated(json_response(await encode_vectors(result)), result.truncated)


async def rerank(catalog: Catalog, request: Request, data: Json) -> Response:
    body = await interpret(data, lambda: convert(data, TeiRerankBody))
    model = choose_pipeline(catalog, request, RERANKER, body.model)
    call = RankRequest(body.query, tuple(body.texts), body.read_truncation(by_default=True), body.raw_scores)
    result = await ask_encoder(model, call, Scores)
    ranks = [
        {"index": index, "score": score} | ({"text": body.texts[index]} if body.return_text else {})
        for index, score in best_first(read_scores(result))[: body.top_n or None]
    ]
    return mark_truncated(json_response(ranks), result.truncated)


def is_predict_body(data: Json) -> bool:
    """Any other, such as one with `parameters` or Vertex's `instances`, is the pipeline's own."""
    first = inputs[0] if isinstance(inputs := data.get("inputs"), list) and inputs else inputs
    return isinstance(first, str | list) and data.keys() <= set(TeiPredictBody.__struct_fields__)


async def predict(model: Model, data: Json) -> Response:
    body = await interpret(data, lambda: convert(data, TeiPredictBody))
    given = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    flat = [one for one in given if isinstance(one, str)]
    batch = [one for one in given if isinstance(one, list)]
    if len(flat) > 2 or (flat and batch):
        raise HandrailError("At /predict a list of texts is one pair. Send a batch as [[text], [text], ...].")
    inputs = tuple(map(tuple, batch or [flat]))
    check_characters((text for one in inputs for text in one), "'inputs'")
    call = ClassifyRequest(inputs, body.read_truncation(by_default=True), body.raw_scores)
    result = await ask_encoder(model, call, Scores)
    rows = await offload(len(result.values), _label_rows, result)
    return mark_truncated(json_response(rows if batch else rows[0]), result.truncated)


def _label_rows(result: Scores) -> list[msgspec.Raw]:
    scores, labels = read_scores(result), result.labels
    rows = (best_first(scores[at : at + len(labels)]) for at in range(0, len(scores), len(labels)))
    return [
        msgspec.Raw(msgspec.json.encode([{"score": score, "label": labels[index]} for index, score in row]))
        for row in rows
    ]
