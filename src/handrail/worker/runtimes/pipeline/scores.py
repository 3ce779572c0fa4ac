"""The requests to rank and to classify, which a cross-encoder and a text classifier answer alike."""

from typing import Any

import numpy
import torch

from handrail.core.errors import HandrailError
from handrail.core.events import Scores
from handrail.core.requests import ClassifyRequest, RankRequest
from handrail.worker.runtimes.pipeline.lengths import Item, shorten
from handrail.worker.runtimes.pipeline.queries import Query, read_texts


def read_items(query: Query, tokenizer: Any, label_count: int) -> list[Item]:
    request: RankRequest | ClassifyRequest = query.inputs
    if isinstance(request, ClassifyRequest):
        read_texts(["".join(texts) for texts in request.inputs])
        return [texts[0] if len(texts) == 1 else (texts[0], texts[1]) for texts in request.inputs]
    if label_count > 1:
        raise HandrailError(f"This model gives a pair {label_count} scores, so it cannot rank.")
    read_texts([request.query + text for text in request.texts], "texts")
    most = request.max_text_tokens
    texts = shorten(query, tokenizer, request.texts, most) if most else request.texts
    return [(request.query, text) for text in texts]


def to_scores(query: Query, config: Any, rows: list[Any]) -> Scores:
    """`rows` has each item's logits."""
    values = torch.from_numpy(numpy.array(rows, "<f4"))
    count = values.shape[1]
    if not query.inputs.raw_scores:
        are_independent = count == 1 or config.problem_type == "multi_label_classification"
        values = values.sigmoid() if are_independent else values.softmax(1)
    labels = tuple(str(config.id2label.get(index, f"LABEL_{index}")) for index in range(count))
    return Scores(values.numpy().tobytes(), labels, query.prompt_tokens, len(query.cut))
