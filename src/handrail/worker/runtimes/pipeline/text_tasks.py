"""The tasks that read text."""

import itertools
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import MAX_PIPELINE_QUESTIONS, MAX_PIPELINE_TEXTS
from handrail.engine.engine import TooLongError
from handrail.worker.runtimes.pipeline.media import each
from handrail.worker.runtimes.pipeline.queries import (
    Count,
    Query,
    Task,
    Template,
    Word,
    Words,
    convert,
    one_or_all,
    read_texts,
)

Activation = Literal["sigmoid", "softmax", "none"]
VECTOR_OPTIONS: dict[str, Any] = {
    "normalize": bool,
    "truncate": bool,
    "truncation_direction": Literal["left", "right", "Left", "Right"],
    "encoding_format": Literal["float"],
}

_DEFAULT_LABELS = 5
_HYPOTHESIS = "This example is {}."  # transformers' default
_MAX_TOKEN_VECTOR_TEXTS = 32  # each is megabytes of JSON
_NO_LIMIT = 10**9  # a tokenizer that has none reports 10**30
_TRUNCATION = "; set the parameter 'truncation' to cut it"


def check_fit(count: int, limit: int | None, remedy: str = "") -> None:
    if limit and count > limit:
        raise TooLongError(f"A text has {count} tokens, and the model reads at most {limit}{remedy}.")


def shorten_context(pipeline: Any, max_tokens: int | None) -> bool:
    """Whether that is less than the model reads."""
    if max_tokens is None or max_tokens >= (token_limit(pipeline) or _NO_LIMIT):
        return False
    pipeline.tokenizer.model_max_length = max_tokens
    return True


def token_limit(pipeline: Any) -> int | None:
    limit: int = pipeline.tokenizer.model_max_length
    return limit if limit < _NO_LIMIT else getattr(pipeline.model.config, "max_position_embeddings", None)


def _fit(pipeline: Any, texts: list[str], cut: bool, remedy: str = "") -> dict[str, Any]:
    """The tokenizer's options for a text or a pair. Left uncut, a long one would fail deep in the model."""
    if cut:
        return {"truncation": True, "max_length": token_limit(pipeline)}
    check_fit(len(pipeline.tokenizer(*texts, verbose=False)["input_ids"]), token_limit(pipeline), remedy)
    return {}


def _read_pair(item: object) -> list[str]:
    if isinstance(item, dict) and item.keys() in ({"text"}, {"text", "text_pair"}):
        return read_texts([item[key] for key in sorted(item)])
    if isinstance(item, list) and len(item) != 2:
        raise HandrailError("A pair in 'inputs' must have two texts.")
    return read_texts(item)


def _classify(pipeline: Any, query: Query) -> Any:
    items = [_read_pair(item) for item in each(query.inputs)]
    read_texts(["".join(item) for item in items])
    options = {"top_k": _DEFAULT_LABELS, **query.options}
    cut, length = options.pop("truncation", "max_length" in options), options.pop("max_length", None)
    if length and not cut:
        raise HandrailError("'max_length' applies only with 'truncation'.")
    check_fit(length or 0, token_limit(pipeline))
    results = []
    for item in items:
        fitting = _fit(pipeline, item, cut, _TRUNCATION) | ({"max_length": length} if length else {})
        results.append(pipeline(dict(zip(("text", "text_pair"), item, strict=False)), **options, **fitting))
    return results


def _tag(pipeline: Any, query: Query) -> Any:
    texts = read_texts(query.inputs)
    if "stride" not in query.options:
        for text in texts:  # transformers would pass over the end of a long one
            _fit(pipeline, [text], False, "; set 'stride' and 'aggregation_strategy' to read it in windows")
    return one_or_all(query.inputs, [pipeline(text, **query.options) for text in texts])


def _fill(pipeline: Any, query: Query) -> Any:
    texts = read_texts(query.inputs)
    for text in texts:
        _fit(pipeline, [text], False)
    return pipeline(query.inputs, **query.options)


def _choose_labels(pipeline: Any, query: Query) -> Any:
    labels = query.options["candidate_labels"]
    texts = read_texts(query.inputs, most=max(1, MAX_PIPELINE_TEXTS // len(labels)))
    options = {"hypothesis_template": _HYPOTHESIS, **query.options}
    if not options.pop("truncate", True):
        for text, label in itertools.product(texts, labels):
            _fit(pipeline, [text, options["hypothesis_template"].format(label)], False)
    results = [pipeline(text, **options) for text in texts]
    ranked = [zip(result["labels"], result["scores"], strict=True) for result in results]
    return one_or_all(query.inputs, [[{"label": a, "score": b} for a, b in pairs] for pairs in ranked])


def _extract(pipeline: Any, query: Query) -> Any:
    options = query.options
    pipeline.tokenizer.truncation_side = options.get("truncation_direction", "right").lower()
    results = []
    for text in read_texts(query.inputs, most=_MAX_TOKEN_VECTOR_TEXTS):
        cut = bool(options.get("truncate", options.get("truncation")))
        fitting = _fit(pipeline, [text], cut, "; set 'truncate' to cut it")
        states = pipeline(text, tokenize_kwargs=fitting, return_tensors=True).float()  # [1, tokens, width]
        results.append(torch.nn.functional.normalize(states, dim=-1) if options.get("normalize") else states)
    return one_or_all(query.inputs, [states.tolist() for states in results])


def _ask_table(pipeline: Any, query: Query) -> Any:
    options = dict(query.options)
    if (question := options.pop("query", None) or options.pop("question", None)) is None:
        raise HandrailError("'inputs' must be an object with 'table' and 'query'.")
    table = convert(query.inputs, dict[str, list[str]] | list[dict[str, str]], "table")
    read_texts(str(table), "table")
    return pipeline(table=table, query=question, **options)


def _decide(pipeline: Any, query: Query) -> Any:
    if "questions" not in query.options:
        raise HandrailError("'inputs' must be an object with 'state' and 'questions'.")
    if len(query.options["questions"]) > MAX_PIPELINE_QUESTIONS:
        raise HandrailError(
            f"A request may ask up to {MAX_PIPELINE_QUESTIONS} questions.", ErrorCode.TOO_LARGE
        )
    _fit(pipeline, read_texts(f"{query.inputs}{query.options['questions']}"), False)
    assets = {name: query.media.image(value) for name, value in query.options.get("assets", {}).items()}
    return pipeline({"state": query.inputs, "questions": query.options["questions"], "assets": assets})


TASKS = {
    "text-classification": Task(
        _classify, {"top_k": Count, "function_to_apply": Activation, "truncation": bool, "max_length": Count}
    ),
    "token-classification": Task(
        _tag,
        {
            "aggregation_strategy": Literal["none", "simple", "first", "average", "max"],
            "ignore_labels": list[Word],
            "stride": Annotated[int, Meta(ge=0)],
        },
    ),
    "fill-mask": Task(_fill, {"top_k": Annotated[int, Meta(ge=1, le=1024)], "targets": Word | Words}),
    "zero-shot-classification": Task(
        _choose_labels,
        {
            "candidate_labels": Word | Words,
            "hypothesis_template": Template,
            "multi_label": bool,
            "truncate": bool,
        },
        ("sequences", "text"),
    ),
    "feature-extraction": Task(_extract, {**VECTOR_OPTIONS, "truncation": bool}),
    "table-question-answering": Task(
        _ask_table,
        {
            **dict.fromkeys(("query", "question"), Word | Words),
            "sequential": bool,
            "padding": bool | Literal["do_not_pad", "longest", "max_length"],
            "truncation": bool | Literal["do_not_truncate", "drop_rows_to_fit"],
        },
        ("table",),
    ),
    "decision": Task(
        _decide, {"questions": dict[str, dict[str, Any]], "assets": dict[Word, str]}, ("state",)
    ),
}
