"""In every task, a text that is too long is either refused, or cut and reported."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta

from handrail.core.errors import HandrailError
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
_SLICE_ITEMS = 32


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
    for start in range(0, len(items), _SLICE_ITEMS):
        if start:
            query.threads.give_way()
        yield items[start : start + _SLICE_ITEMS]


def shorten(query: Query, tokenizer: Any, texts: Sequence[str], max_tokens: int) -> list[str]:
    """Each text's first tokens, not counting special ones."""
    shortened = list(texts)
    for index, text in enumerate(texts):
        if len(text.encode()) >= max_tokens:  # a token has at least one byte, but for a leading space
            ids = tokenizer(text, add_special_tokens=False, verbose=False)
            if len(ids["input_ids"]) > max_tokens:
                shortened[index] = (
                    text[: ids.token_to_chars(max_tokens - 1).end]
                    if tokenizer.is_fast
                    else tokenizer.decode(ids["input_ids"][:max_tokens])
                )
                query.cut.add(index)
            query.threads.give_way()
    return shortened


def fit(
    query: Query, tokenizer: Any, items: Sequence[Item], truncation: Truncation | None, remedy: str = ""
) -> None:
    """Before any is computed. Left uncut, a long one would fail deep in the model."""
    counts = [
        len(ids)
        for some in in_slices(query, items)
        for ids in tokenizer(list(some), verbose=False)["input_ids"]
    ]
    account(query, tokenizer, items, counts, truncation, remedy)


def account(
    query: Query,
    tokenizer: Any,
    items: Sequence[Item],
    counts: Sequence[int],
    truncation: Truncation | None,
    remedy: str = "",
) -> None:
    """`counts` are the items' tokens before any cut."""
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
