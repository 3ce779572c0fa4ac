"""The tasks that read text."""

import copy
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Scores
from handrail.core.limits import MAX_PIPELINE_FILLINGS, MAX_PIPELINE_QUESTIONS, MAX_PIPELINE_TEXTS
from handrail.core.requests import ClassifyRequest, RankRequest, Truncation
from handrail.worker.runtimes.pipeline.lengths import (
    CUTTING_OPTIONS,
    TRUNCATE_REMEDY,
    TRUNCATION_OPTIONS,
    Item,
    account,
    check_fit,
    check_windows,
    cutting,
    fit,
    reading_whole,
    take_truncation,
    token_limit,
)
from handrail.worker.runtimes.pipeline.media import each
from handrail.worker.runtimes.pipeline.queries import (
    CLASS_OPTIONS,
    ZERO_SHOT_OPTIONS,
    Count,
    Query,
    Task,
    Word,
    Words,
    convert,
    one_or_all,
    read_texts,
)
from handrail.worker.runtimes.pipeline.scores import read_items, to_scores

VECTOR_OPTIONS: dict[str, Any] = {
    "normalize": bool,
    "encoding_format": Literal["float"],
    **TRUNCATION_OPTIONS,
}

_DEFAULT_LABELS = 5
_HYPOTHESIS = "This example is {}."  # transformers' default
_MAX_TOKEN_VECTOR_TEXTS = 32  # each is megabytes of JSON


def _read_item(item: object) -> Item:
    if isinstance(item, dict) and item.keys() in ({"text"}, {"text", "text_pair"}):
        item = [item[key] for key in sorted(item)]
    elif isinstance(item, list) and len(item) != 2:
        raise HandrailError("A pair in 'inputs' must have two texts.")
    first, *second = read_texts(item)
    return (first, second[0]) if any(second) else first  # as the pipeline takes an empty one


def _classify(pipeline: Any, query: Query) -> Any:
    items = [_read_item(item) for item in each(query.inputs)]
    read_texts(["".join(item) for item in items])
    tokenizer, options = pipeline.tokenizer, {"top_k": _DEFAULT_LABELS, **query.options}
    length = options.pop("max_length", None)
    truncation = take_truncation(options, tokenizer, by_default=length is not None)
    if length:
        if not truncation:
            raise HandrailError("'max_length' applies only with 'truncation'.")
        check_fit(length, token_limit(tokenizer))
        truncation = replace(truncation, max_tokens=min(length, truncation.max_tokens or length))
    items = fit(query, tokenizer, items, truncation, TRUNCATE_REMEDY)

    def classify(item: Item) -> Any:
        texts = {"text": item} if isinstance(item, str) else {"text": item[0], "text_pair": item[1]}
        return pipeline(texts, **options, **cutting(tokenizer, truncation))

    return query.map(classify, items)


def _answer_scoring(pipeline: Any, query: Query) -> Scores:
    tokenizer, config, truncation = pipeline.tokenizer, pipeline.model.config, query.inputs.truncation
    items = read_items(query, tokenizer, config.num_labels)
    items = fit(query, tokenizer, items, truncation)

    def score(item: Item) -> Any:
        tokens = tokenizer([item], return_tensors="pt", **cutting(tokenizer, truncation))
        return pipeline.forward(tokens)["logits"][0].float().numpy()

    return to_scores(query, config, query.map(score, items))


def _tag(pipeline: Any, query: Query) -> Any:
    tokenizer, options, texts = pipeline.tokenizer, query.options, read_texts(query.inputs)
    truncation = take_truncation(options, tokenizer, by_default=False)
    if "stride" in options:
        if truncation:
            raise HandrailError("'stride' reads all of a text, so 'truncate' does not apply.")
        return one_or_all(query.inputs, _tag_in_windows(pipeline, query, texts))
    remedy = "; set 'stride' and 'aggregation_strategy' to read it in windows, or 'truncate' to cut it"
    parts = fit(query, tokenizer, texts, truncation, remedy)  # transformers would pass over a long one's end

    def tag(index: int) -> Any:
        cutting(tokenizer, truncation)
        entities = pipeline(parts[index], **options)
        if truncation and truncation.from_left and tokenizer.is_fast:  # offsets count from the text's start
            dropped = len(texts[index]) - len(parts[index])
            return [one | {"start": one["start"] + dropped, "end": one["end"] + dropped} for one in entities]
        return entities

    return one_or_all(query.inputs, query.map(tag, range(len(texts))))


def _tag_in_windows(pipeline: Any, query: Query, texts: list[str]) -> list[Any]:
    """In the pipeline's three steps, as its first and last would stop other calls for a whole text."""
    splitting, _, merging = pipeline._sanitize_parameters(**query.options)
    length, stride = pipeline.tokenizer.model_max_length, query.options["stride"]
    if stride >= (room := length - pipeline.tokenizer.num_special_tokens_to_add()):
        raise HandrailError(f"'stride' must be less than {room}, the tokens of text in a window.")
    splitter = copy.copy(pipeline)
    with reading_whole(query, pipeline.tokenizer, texts) as splitter.tokenizer:
        counts = list(map(len, splitter.tokenizer(texts, verbose=False)["input_ids"]))
        check_windows(sum(1 + len(range(length, count, room - stride)) for count in counts), "stride")
        windows = [list(splitter.preprocess(text, **splitting)) for text in texts]
    query.count(sum(counts))

    def tag(window: dict[str, Any]) -> Any:
        return pipeline.postprocess([pipeline.forward(window)], **merging)

    every = [one | {"sentence": text} for text, own in zip(texts, windows, strict=True) for one in own]
    found, results = iter(query.map(tag, every)), []
    for own in windows:
        entities = [entity for _ in own for entity in next(found)]
        results.append(pipeline.aggregate_overlapping_entities(entities) if len(own) > 1 else entities)
    return results


def _fill(pipeline: Any, query: Query) -> Any:
    tokenizer, options, texts = pipeline.tokenizer, query.options, read_texts(query.inputs)
    truncation = take_truncation(options, tokenizer, by_default=False)
    texts = fit(query, tokenizer, texts, truncation, TRUNCATE_REMEDY)
    masks = max(text.count(tokenizer.mask_token) for text in texts)
    if (count := masks * (options.get("top_k") or _DEFAULT_LABELS)) > MAX_PIPELINE_FILLINGS:
        message = f"A text's masks times 'top_k' are {count:,}; the limit is {MAX_PIPELINE_FILLINGS:,}."
        raise HandrailError(message, ErrorCode.TOO_LARGE)
    results = query.map(
        lambda text: pipeline(text, tokenizer_kwargs=cutting(tokenizer, truncation), **options), texts
    )
    return results if len(results) > 1 else results[0]


def _classify_zero_shot(pipeline: Any, query: Query) -> Any:
    """In the pipeline's three steps, as the whole would compute one label after another."""
    tokenizer, options, labels = pipeline.tokenizer, query.options, query.options["candidate_labels"]
    texts = read_texts(query.inputs, most=max(1, MAX_PIPELINE_TEXTS // len(labels)))
    template = options.get("hypothesis_template", _HYPOTHESIS)
    truncation = take_truncation(options, tokenizer, by_default=True)
    pairs = [(text, template.format(label)) for text in texts for label in labels]
    read_texts([text for text, _ in pairs])  # each is read once for each label
    trimmed = [text for text, _ in fit(query, tokenizer, pairs, truncation)]
    query.cut = {index // len(labels) for index in query.cut}

    def entail(pair: tuple[str, str]) -> Any:
        cutting(tokenizer, truncation)
        (tokens,) = pipeline.preprocess(pair[0], [pair[1]], template)
        check_fit(tokens["input_ids"].numel(), token_limit(tokenizer))  # only the text is cut, never a label
        return pipeline.forward(tokens)

    outputs = query.map(entail, list(zip(trimmed, labels * len(texts), strict=True)))
    results = [
        pipeline.postprocess(outputs[start : start + len(labels)], options.get("multi_label", False))
        for start in range(0, len(outputs), len(labels))
    ]
    ranked = [zip(result["labels"], result["scores"], strict=True) for result in results]
    return one_or_all(query.inputs, [[{"label": a, "score": b} for a, b in one] for one in ranked])


def _extract(pipeline: Any, query: Query) -> Any:
    tokenizer, texts = pipeline.tokenizer, read_texts(query.inputs, most=_MAX_TOKEN_VECTOR_TEXTS)
    truncation = take_truncation(query.options, tokenizer, by_default=False)
    texts = fit(query, tokenizer, texts, truncation, TRUNCATE_REMEDY)

    def extract(text: str) -> Any:
        states = pipeline(text, tokenize_kwargs=cutting(tokenizer, truncation), return_tensors=True).float()
        if query.options.get("normalize"):  # [1, tokens, width]
            states = torch.nn.functional.normalize(states, dim=-1)
        return states.tolist()

    return one_or_all(query.inputs, query.map(extract, texts))


def _ask_table(pipeline: Any, query: Query) -> Any:
    options = dict(query.options)
    if "query" in options and "question" in options:
        raise HandrailError("'query' and 'question' are one parameter; give only one.")
    if (question := options.pop("query", None) or options.pop("question", None)) is None:
        raise HandrailError("'inputs' must be an object with 'table' and 'query'.")
    table = convert(query.inputs, dict[str, list[str]] | list[dict[str, str]], "table")
    read_texts(str(table), "table")
    import pandas  # type: ignore[import-untyped]  # only this pipeline needs it

    questions, frame = read_texts(question, "query"), pandas.DataFrame(table)
    whole = [
        pipeline.preprocess({"table": frame, "query": one}, False, "do_not_truncate") for one in questions
    ]
    cuts = options.get("truncation", pipeline.type == "tapas") not in (False, "do_not_truncate")
    counts = [tokens["input_ids"].numel() for tokens in whole]
    account(query, pipeline.tokenizer, questions, counts, Truncation() if cuts else None)
    return pipeline(table=table, query=question, **options)


def _decide(pipeline: Any, query: Query) -> Any:
    if "questions" not in query.options:
        raise HandrailError("'inputs' must be an object with 'state' and 'questions'.")
    if len(query.options["questions"]) > MAX_PIPELINE_QUESTIONS:
        raise HandrailError(
            f"A request may ask up to {MAX_PIPELINE_QUESTIONS} questions.", ErrorCode.TOO_LARGE
        )
    fit(query, pipeline.tokenizer, read_texts(f"{query.inputs}{query.options['questions']}"), None)
    assets = {name: query.media.image(value) for name, value in query.options.get("assets", {}).items()}
    return pipeline({"state": query.inputs, "questions": query.options["questions"], "assets": assets})


TASKS = {
    "text-classification": Task(
        _classify,
        {**CLASS_OPTIONS, "max_length": Count, **TRUNCATION_OPTIONS},
        records=dict.fromkeys((RankRequest, ClassifyRequest), _answer_scoring),
    ),
    "token-classification": Task(
        _tag,
        {
            "aggregation_strategy": Literal["none", "simple", "first", "average", "max"],
            "ignore_labels": list[Word],
            "stride": Annotated[int, Meta(ge=0)],
            **CUTTING_OPTIONS,
        },
    ),
    "fill-mask": Task(
        _fill, {"top_k": Annotated[int, Meta(ge=1, le=1024)], "targets": Word | Words, **TRUNCATION_OPTIONS}
    ),
    "zero-shot-classification": Task(
        _classify_zero_shot,
        {**ZERO_SHOT_OPTIONS, "multi_label": bool, **CUTTING_OPTIONS},
        ("sequences", "text"),
    ),
    "feature-extraction": Task(_extract, VECTOR_OPTIONS),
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
