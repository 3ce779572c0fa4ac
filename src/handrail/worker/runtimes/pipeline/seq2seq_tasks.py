"""Summarization and translation, with the defaults of transformers 4's pipelines."""

from typing import Any, Literal

import torch

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import MAX_PIPELINE_TOKENS
from handrail.worker.runtimes.pipeline.generation import GENERATION, take_generation
from handrail.worker.runtimes.pipeline.languages import Direction, choose_direction
from handrail.worker.runtimes.pipeline.lengths import (
    TRUNCATE_REMEDY,
    TRUNCATION_OPTIONS,
    cutting,
    fit,
    in_slices,
    take_truncation,
    token_limit,
)
from handrail.worker.runtimes.pipeline.queries import Options, Query, Task, Word, read_texts
from handrail.worker.runtimes.pipeline.seq2seq_loop import SOURCE_ROWS, Seq2SeqLoop
from handrail.worker.runtimes.pipeline.text_model import TextModel

_BEAMS = 4
_REPLY_TOKENS = 256
_TEXTS_AT_ONCE = 8
# Of all the beams in a search, which each have keys and values: what texts share, and what one may have.
_SHARED_BEAM_TOKENS, _MOST_BEAM_TOKENS = 9 * 1024, _BEAMS * (MAX_PIPELINE_TOKENS + 1)


def _summarize(writer: TextModel, query: Query) -> Any:
    return [{"summary_text": text} for text in _rewrite(writer, query, Direction(writer.task))]


def _translate(writer: TextModel, query: Query) -> Any:
    direction = choose_direction(writer, query.options)
    return [{"translation_text": text} for text in _rewrite(writer, query, direction)]


def _rewrite(writer: TextModel, query: Query, direction: Direction) -> list[str]:
    model, tokenizer = writer.model, writer.tokenizer
    stored = (getattr(model.config, "task_specific_params", None) or {}).get(direction.task, {})
    prefix = direction.marker + (stored.get("prefix", getattr(model.config, "prefix", None)) or "")
    options = _generation_options(model, stored, take_generation(model, dict(query.options)))
    if direction.first_token is not None:
        options["forced_bos_token_id"] = direction.first_token
    sources = read_texts(query.inputs)
    prompts = _tokenize(writer, prefix, sources, direction, query)
    cleans = query.options.get("clean_up_tokenization_spaces", False)
    if (beam_tokens := options["num_beams"] * options["max_length"]) > _MOST_BEAM_TOKENS:
        found = f"'num_beams' times the reply's greatest length is {beam_tokens:,}"
        raise HandrailError(f"{found}; the limit is {_MOST_BEAM_TOKENS:,}.", ErrorCode.TOO_LARGE)
    count = min(_TEXTS_AT_ONCE, max(_SHARED_BEAM_TOKENS // beam_tokens, 1))
    if isinstance(model.generate, Seq2SeqLoop):  # which bounds its memory by the number of searches
        count = min(count, max(SOURCE_ROWS // max(map(len, prompts)), 1))

    def write(start: int) -> list[str]:
        rows = [torch.tensor(ids, device=model.device) for ids in prompts[start : start + count]]
        pad = torch.nn.utils.rnn.pad_sequence
        written = model.generate(
            input_ids=pad(rows, batch_first=True, padding_value=tokenizer.pad_token_id or 0),
            attention_mask=pad([torch.ones_like(row) for row in rows], batch_first=True),
            **options,
        )
        texts = tokenizer.batch_decode(written, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [tokenizer.clean_up_tokenization(text) if cleans else text for text in texts]

    replies = [text for texts in query.map(write, range(0, len(prompts), count)) for text in texts]
    # Given nothing, a model makes a sentence up.
    return [reply if source.strip() else "" for source, reply in zip(sources, replies, strict=True)]


def _tokenize(
    writer: TextModel, prefix: str, texts: list[str], direction: Direction, query: Query
) -> list[list[int]]:
    tokenizer, options = writer.tokenizer, dict(query.options)
    if isinstance(strategy := options.get("truncation"), str):
        options["truncation"] = strategy != "do_not_truncate"
    # Nothing limits mT5's positions, and no request can be cancelled within a layer of the encoder.
    tokenizer.model_max_length = token_limit(tokenizer) or MAX_PIPELINE_TOKENS
    truncation = take_truncation(options, tokenizer, by_default=False)
    texts = fit(query, tokenizer, [prefix + text for text in texts], truncation, TRUNCATE_REMEDY)
    prompts: list[list[int]] = []
    for some in in_slices(query, texts):
        if direction.source:
            tokenizer.src_lang = direction.source
        prompts += tokenizer(some, verbose=False, **cutting(tokenizer, truncation))["input_ids"]
    if prefix.strip():  # it names the task or the language, so no cut may drop it
        opening = tokenizer(prefix.strip())["input_ids"][:-1]  # less the end token
        for index in query.cut:
            if len(prompts[index]) <= len(opening) + 1:
                raise HandrailError(f"The cut leaves no text, as the model adds {len(opening) + 1} tokens.")
            prompts[index][: len(opening)] = opening
    return prompts


def _generation_options(model: Any, stored: Options, asked: Options) -> Options:
    """The request's, over the task's in the checkpoint, over its generation config, over the defaults."""
    config = model.generation_config
    stored = {name: value for name, value in stored.items() if name in vars(config)}
    # One length for both spellings, or a stored `max_new_tokens` would overrule a request's `max_length`.
    lengths = [_length_in(layer) for layer in (asked, stored, vars(config))]
    length = next((one for one in lengths if one is not None), _REPLY_TOKENS + 1)
    return {
        "num_beams": config.num_beams or _BEAMS,
        **stored,
        **asked,
        "max_length": min(length, getattr(model.config, "max_position_embeddings", length)),
        "max_new_tokens": None,
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
    }


def _length_in(options: Options) -> int | None:
    """With the decoder's start token."""
    new: int | None = options.get("max_new_tokens")
    return options.get("max_length") if new is None else new + 1


_OPTIONS = {
    **TRUNCATION_OPTIONS,
    "truncation": bool | Literal["do_not_truncate", "longest_first", "only_first"],
    "clean_up_tokenization_spaces": bool,
    **GENERATION,
}
TASKS = {
    "summarization": Task(_summarize, _OPTIONS, ("text", "inputs")),
    "translation": Task(_translate, {"src_lang": Word, "tgt_lang": Word, **_OPTIONS}, ("text", "inputs")),
}
