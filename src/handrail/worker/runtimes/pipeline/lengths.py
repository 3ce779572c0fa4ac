"""In every task, a text that is too long is either refused, or cut and reported."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from msgspec import Meta

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import MAX_PIPELINE_WINDOWS, MAX_SPARSE_CHARACTERS
from handrail.core.requests import Truncation
from handrail.engine.engine import TooLongError
from handrail.worker.runtimes.pipeline.queries import Options, Query

Item = str | tuple[str, str]  # what the model reads as one sequence

# For the pipelines that cut only at the model's own limit.
CUTTING_OPTIONS: dict[str, Any] = {
    "truncate": bool,
    "truncation": bool,  # transformers' spelling
    "truncation_direction": Literal["left", "right", "Left", "Right"],
}
TRUNCATION_OPTIONS = {**CUTTING_OPTIONS, "truncate_prompt_tokens": Annotated[int, Meta(ge=-1, le=2**24)]}
TRUNCATE_REMEDY = "; set the parameter 'truncate' to cut it"

_NO_LIMIT = 10**9  # a tokenizer that has none reports 10**30
_SLICE_ITEMS, _SLICE_CHARACTERS = 32, 2**15
_LONG_TOKEN_CHARACTERS = 32
_SPARE_TOKENS = 16  # a word that was cut in two may get other tokens


def token_limit(tokenizer: Any) -> int | None:
    limit: int = tokenizer.model_max_length
    return limit if limit < _NO_LIMIT else None


def limit_context(tokenizer: Any, config: Any, max_tokens: int | None) -> bool:
    """Gives the tokenizer the limit, as pipelines cut at that. Returns whether `max_tokens` has set it."""
    own = token_limit(tokenizer) or getattr(config, "max_position_embeddings", None) or -1  # XLNet says -1
    limits = [limit for limit in (own, max_tokens) if limit and limit > 0]
    tokenizer.model_max_length = min(limits, default=tokenizer.model_max_length)
    return bool(limits) and min(limits) != own


def take_truncation(options: Options, tokenizer: Any, *, by_default: bool) -> Truncation | None:
    """Removes the options that say how to cut. Unless they name a side, it is the checkpoint's."""
    given = {options.pop(name) for name in ("truncate", "truncation") if name in options}
    if len(given) > 1:
        raise HandrailError("'truncate' and 'truncation' are one parameter, and have different values.")
    own_side = getattr(tokenizer, "init_kwargs", {}).get("truncation_side", "right")
    side = options.pop("truncation_direction", own_side).lower()
    if (length := options.pop("truncate_prompt_tokens", None)) is None:
        return Truncation(side == "left") if any(given or [by_default]) else None
    if length == 0:
        raise HandrailError("'truncate_prompt_tokens' must be at least 1, or -1 for the model's limit.")
    if False in given:
        raise HandrailError("'truncate_prompt_tokens' cuts a text, so 'truncate' cannot be false.")
    return Truncation(side == "left", None if length < 0 else length)


def check_fit(count: int, limit: int | None, remedy: str = "") -> None:
    if limit and count > limit:
        raise TooLongError(f"A text has {count} tokens, and the model reads at most {limit}{remedy}.")


def cut_length(tokenizer: Any, truncation: Truncation | None) -> int | None:
    limit, asked = token_limit(tokenizer), truncation and truncation.max_tokens
    return min(asked, limit or asked) if asked else limit


def cutting(tokenizer: Any, truncation: Truncation | None) -> Options:
    """The tokenizer's arguments. The side is its state, so call it before other calls may run."""
    tokenizer.truncation_side = "left" if truncation and truncation.from_left else "right"
    if truncation is None or (length := cut_length(tokenizer, truncation)) is None:
        return {}
    return {"truncation": "longest_first", "max_length": length}


def in_slices(query: Query, items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """Other calls run between them."""
    start = characters = 0
    for end, item in enumerate(items, 1):
        characters += len(item) if isinstance(item, str) else sum(map(len, item))
        if end in (start + _SLICE_ITEMS, len(items)) or characters >= _SLICE_CHARACTERS:
            if start:
                query.threads.give_way()
            yield items[start:end]
            start, characters = end, 0


@contextmanager
def reading_whole(query: Query, tokenizer: Any, texts: Sequence[str]) -> Iterator[Any]:
    """The tokenizer for texts that are read in windows, and so cannot be clipped.

    Long ones get a copy, one request at a time, while other calls run and change the original's settings.
    """
    cutting(tokenizer, None)
    if sum(map(len, texts)) <= _SLICE_CHARACTERS:
        yield tokenizer
        return
    if not hasattr(tokenizer, "handrail_spare"):
        tokenizer.handrail_spare = copy.deepcopy(tokenizer), threading.Lock()
    spare, lock = tokenizer.handrail_spare
    with query.threads.unlocked(), lock:
        query.threads.check_wanted()
        yield spare


def check_windows(count: int, overlap_option: str) -> None:
    if count > MAX_PIPELINE_WINDOWS:
        message = f"The texts need {count} windows; the limit is {MAX_PIPELINE_WINDOWS}."
        raise HandrailError(f"{message} Send less, or lower '{overlap_option}'.", ErrorCode.TOO_LARGE)


def clip(
    query: Query, tokenizer: Any, items: Sequence[Item], truncation: Truncation | None, remedy: str = ""
) -> list[Item]:
    """Of a huge text only the end that a cut would keep. Counting all of it would stop every other call."""
    length = cut_length(tokenizer, truncation) or _NO_LIMIT

    def clip_text(text: str, other: str = "") -> str:
        # It keeps more tokens than an ordinary text beside it, as a pair's longer one gets the odd token.
        tokens = length + min(len(other), _SLICE_CHARACTERS)
        part = _read_end(query, tokenizer, text, tokens, from_left=bool(truncation and truncation.from_left))
        if truncation is None and len(part) < len(text):
            raise TooLongError(f"A text has too many tokens, and the model reads at most {length}{remedy}.")
        return part

    return [
        clip_text(one) if isinstance(one, str) else (clip_text(*one), clip_text(*one[::-1])) for one in items
    ]


def _read_end(query: Query, tokenizer: Any, text: str, count: int, *, from_left: bool = False) -> str:
    """Its start, or its end, with more than `count` tokens; or all of it."""
    size = max(_SLICE_CHARACTERS, count)
    while size < len(text):
        query.threads.give_way()
        part = text[-size:] if from_left else text[:size]
        if len(tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]) > count + _SPARE_TOKENS:
            return part
        if size >= max(MAX_SPARSE_CHARACTERS, count * _LONG_TOKEN_CHARACTERS):
            message = f"A text has {size:,} characters in a row with hardly a token; remove its blank space."
            raise HandrailError(message, ErrorCode.TOO_LARGE)
        size *= 2
    return text


def shorten(query: Query, tokenizer: Any, texts: Sequence[str], max_tokens: int) -> list[str]:
    """Each text's first tokens, not counting special ones."""
    shortened = list(texts)
    for index, text in enumerate(texts):
        if len(text.encode()) >= max_tokens:  # a token has at least one byte, but for a leading space
            start = _read_end(query, tokenizer, text, max_tokens)
            tokens = tokenizer(start, add_special_tokens=False, verbose=False)
            if len(tokens["input_ids"]) > max_tokens:
                shortened[index] = _keep(tokenizer, text, tokens, max_tokens)
                query.cut.add(index)
            query.threads.give_way()
    return shortened


def _keep(tokenizer: Any, text: str, tokens: Any, count: int, *, from_left: bool = False) -> str:
    """The text of its first `count` tokens, or its last."""
    if len(ids := tokens["input_ids"]) <= count:
        return text
    if not tokenizer.is_fast:
        return str(tokenizer.decode(ids[-count:] if from_left else ids[:count]))
    if from_left:
        return text[tokens.token_to_chars(len(ids) - count).start :]
    return text[: tokens.token_to_chars(count - 1).end]


def _trim(tokenizer: Any, item: Item, length: int, *, from_left: bool) -> Item:
    """Drops text far beyond the cut, and leaves the cut itself to the tokenizer.

    That builds every overflowing piece, and for a pair every combination of them: gigabytes for 100 kB.
    The longer text stays longer, as it gets the odd token.
    """
    texts = [item] if isinstance(item, str) else list(item)
    tokens = [tokenizer(text, add_special_tokens=False, verbose=False) for text in texts]
    for times, at in enumerate(sorted(range(len(texts)), key=lambda at: len(tokens[at]["input_ids"])), 1):
        count = times * (length + _SPARE_TOKENS)
        texts[at] = _keep(tokenizer, texts[at], tokens[at], count, from_left=from_left)
    return texts[0] if isinstance(item, str) else (texts[0], texts[1])


def fit(
    query: Query, tokenizer: Any, items: Sequence[Item], truncation: Truncation | None, remedy: str = ""
) -> list[Any]:
    """Before any is computed, as a long one would fail deep in the model. Returns as `account` does."""
    items = clip(query, tokenizer, items, truncation, remedy)
    counts = [
        len(ids)
        for some in in_slices(query, items)
        for ids in tokenizer(list(some), verbose=False)["input_ids"]
    ]
    return account(query, tokenizer, items, counts, truncation, remedy)


def account(
    query: Query,
    tokenizer: Any,
    items: Sequence[Item],
    counts: Sequence[int],
    truncation: Truncation | None,
    remedy: str = "",
) -> list[Any]:
    """`counts` are the items' tokens before any cut. Returns the items to tokenize in their place."""
    if not min(counts):
        raise HandrailError("A text has no tokens, and the model adds none.")
    length = cut_length(tokenizer, truncation) or _NO_LIMIT
    if long := [index for index, count in enumerate(counts) if count > length]:
        if truncation is None:
            check_fit(max(counts), length, remedy)
        is_pair = any(isinstance(items[index], tuple) for index in long)
        if length <= (special := tokenizer.num_special_tokens_to_add(is_pair)):
            raise HandrailError(f"A cut to {length} tokens leaves no text, as the model adds {special}.")
    query.count(sum(min(count, length) for count in counts), cut=long)
    trimmed = list(items)
    for index in long:
        if truncation and counts[index] > 2 * (length + _SPARE_TOKENS):
            trimmed[index] = _trim(tokenizer, items[index], length, from_left=truncation.from_left)
            query.threads.give_way()
    return trimmed
