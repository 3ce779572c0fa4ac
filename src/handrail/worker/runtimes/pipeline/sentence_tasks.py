"""Embeddings, similarity and ranking, by sentence-transformers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy
import torch

from handrail.core.errors import HandrailError
from handrail.core.events import Embeddings
from handrail.core.model import EMBEDDING_TASKS
from handrail.core.requests import ClassifyRequest, EmbeddingRequest, RankRequest
from handrail.worker.runtimes.pipeline.lengths import TRUNCATION_OPTIONS, take_truncation
from handrail.worker.runtimes.pipeline.queries import (
    Count,
    Pending,
    Query,
    Task,
    Word,
    convert,
    one_or_all,
    read_texts,
)
from handrail.worker.runtimes.pipeline.scores import read_items, to_scores
from handrail.worker.runtimes.pipeline.sentence_models import SentenceModel
from handrail.worker.runtimes.pipeline.text_tasks import VECTOR_OPTIONS

_LEAST_NORM = 1e-12  # as torch's normalize has it


def _find_prompt(model: Any, name: str | None = None) -> str:
    if name and name not in model.prompts:
        known = ", ".join(model.prompts) or "none"
        raise HandrailError(f"The model has no prompt '{name[:100]}'. Prompts: {known}.")
    return model.prompts.get(name or model.default_prompt_name) or ""


def _shaping(reader: SentenceModel, width: int | None, normalize: bool | None) -> Callable[[list[Any]], Any]:
    """The function makes [texts, dimensions] of the model's rows."""
    if reader.is_unit and normalize is False:
        raise HandrailError("This model always normalises, so 'normalize' cannot be false.")
    most = min(reader.model.truncate_dim or reader.width, reader.width)
    if width and width > most:
        raise HandrailError(f"'dimensions' is {width}, and the model's vectors have {most}.")
    width = width or most
    rescales = (normalize and not (reader.is_unit and width == reader.width)) or (
        reader.is_unit and width < most
    )

    def shape(rows: list[Any]) -> Any:
        vectors = numpy.array(rows, "<f4")[:, :width]
        if rescales:
            return vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True).clip(_LEAST_NORM)
        return vectors

    return shape


def _answer_embedding(reader: SentenceModel, query: Query) -> Pending:
    request: EmbeddingRequest = query.inputs
    shape = _shaping(reader, request.dimensions, request.normalize)
    texts, prompt = read_texts(list(request.texts), "input"), _find_prompt(reader.model, request.prompt_name)

    def finish(rows: list[Any]) -> Embeddings:
        vectors = shape(rows)
        return Embeddings(vectors.tobytes(), vectors.shape[1], query.prompt_tokens, len(query.cut))

    return Pending(reader.read(query, texts, prompt, request.truncation), finish)


def _answer_scoring(reader: SentenceModel, query: Query) -> Pending:
    config, request = reader.model.transformers_model.config, query.inputs
    items = read_items(query, reader.tokenizer, reader.width)
    future = reader.read(query, items, _find_prompt(reader.model), request.truncation)
    return Pending(future, partial(to_scores, query, config))


def _read(reader: SentenceModel, query: Query, items: Sequence[Any]) -> list[Any]:
    prompt = _find_prompt(reader.model, query.options.get("prompt_name"))
    truncation = take_truncation(query.options, reader.tokenizer, by_default=True)
    return query.threads.wait(reader.read(query, items, prompt, truncation))


def _embed_or_compare(reader: SentenceModel, query: Query) -> Any:
    inputs = query.inputs
    shape = _shaping(reader, query.options.get("dimensions"), query.options.get("normalize"))
    if not isinstance(inputs, dict):
        return one_or_all(inputs, list(shape(_read(reader, query, read_texts(inputs)))))
    if inputs.keys() != {"source_sentence", "sentences"}:
        raise HandrailError("'inputs' must be texts, or an object with 'source_sentence' and 'sentences'.")
    texts = read_texts(inputs["source_sentence"], "source_sentence", most=1)
    vectors = torch.tensor(shape(_read(reader, query, texts + read_texts(inputs["sentences"], "sentences"))))
    return torch.cosine_similarity(vectors[:1], vectors[1:]).tolist()


def _rank(reader: SentenceModel, query: Query) -> Any:
    options = query.options
    if "query" not in options and "return_documents" not in options:
        pairs = convert(query.inputs, list[Any], "inputs")
        is_single = bool(pairs) and isinstance(pairs[0], str)
        pairs = convert([pairs] if is_single else pairs, list[tuple[str, str]], "inputs")
        scores = _score(reader, query, pairs)
        return {"scores": scores[0] if is_single else scores}
    if reader.width > 1:
        raise HandrailError("This model gives a pair several scores, so it cannot rank; send pairs.")
    question, texts = read_texts(options.get("query"), "query")[0], read_texts(query.inputs, "texts")
    read_texts([question] * len(texts), "query")  # before it is copied into each pair
    scores = _score(reader, query, [(question, text) for text in texts])
    return [
        {"index": i, "score": scores[i], **({"text": texts[i]} if options.get("return_documents") else {})}
        for i in sorted(range(len(texts)), key=lambda i: -scores[i])
    ]


def _score(reader: SentenceModel, query: Query, pairs: list[tuple[str, str]]) -> Any:
    read_texts([first + second for first, second in pairs])
    logits = torch.tensor(numpy.array(_read(reader, query, pairs)))
    return (reader.model.activation_fn or torch.clone)(logits).squeeze(-1).tolist()


_EMBEDDING = Task(
    _embed_or_compare,
    {**VECTOR_OPTIONS, "prompt_name": Word, "dimensions": Count},
    records={EmbeddingRequest: _answer_embedding},
)
TASKS = {
    **dict.fromkeys(EMBEDDING_TASKS, _EMBEDDING),
    "text-ranking": Task(
        _rank,
        {"query": str, "return_documents": bool, **TRUNCATION_OPTIONS},
        ("texts", "sentences"),
        dict.fromkeys((RankRequest, ClassifyRequest), _answer_scoring),
    ),
}
