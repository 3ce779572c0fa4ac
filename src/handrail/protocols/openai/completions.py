"""`/v1/completions`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from msgspec import Meta
from starlette.responses import Response

from handrail.core.errors import HandrailError
from handrail.core.events import Event, Finished, PromptScores, Text, Token
from handrail.core.limits import MAX_GENERATIONS, MAX_PROMPT_IDS
from handrail.core.model import Model
from handrail.core.requests import GenerationRequest, TokenIds
from handrail.protocols.generation.fields import (
    NonEmpty,
    TokenId,
    TopTokenCount,
    convert,
    drop_defaults,
    interpret,
)
from handrail.protocols.generation.names import select
from handrail.protocols.generation.replies import CollectedReply
from handrail.protocols.http import Json
from handrail.protocols.openai.answers import Style, answer, finish_reason, spelling
from handrail.protocols.openai.options import IDLE_OPTIONS, Options

_Ids = Annotated[list[TokenId], Meta(min_length=1)]


class CompletionBody(Options, kw_only=True):
    prompt: NonEmpty | Annotated[list[NonEmpty | TokenId | _Ids], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0)] = 16
    echo: bool = False
    logprobs: TopTokenCount | None = None


async def answer_completion(models: Sequence[Model], data: Json) -> Response:
    body = await interpret(
        data, lambda: convert(drop_defaults(data, IDLE_OPTIONS | {"suffix": ""}), CompletionBody)
    )
    if body.max_tokens == 0 and not body.echo:
        raise HandrailError("'max_tokens' may be 0 only with 'echo'.")
    selection = select(models, body.model)
    generations = [
        replace(
            body.generation(prompt),
            adapter=selection.adapter,
            max_new_tokens=body.max_tokens,
            echo_prompt=body.echo,
            top_tokens=body.logprobs,
            score_prompt=body.echo and body.logprobs is not None,
        )
        for prompt in await interpret(data, lambda: _prompts(body))
    ]
    style = Style("cmpl", "text_completion", "text_completion", _CompletionChoice)
    return await answer(selection, generations, body, style)


def _prompts(body: CompletionBody) -> list[str | TokenIds]:
    items: Sequence[str | int | list[int]] = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if ids := [item for item in items if isinstance(item, int)]:
        if len(ids) < len(items):
            raise HandrailError("'prompt' mixes token ids with whole prompts.")
        items = [ids]
    if (count := len(items) * body.n) > MAX_GENERATIONS:
        raise HandrailError(f"'prompt' and 'n' ask for {count} completions; the limit is {MAX_GENERATIONS}.")
    if (count := sum(len(item) for item in items if isinstance(item, list))) > MAX_PROMPT_IDS:
        raise HandrailError(f"'prompt' has {count} token ids; the limit is {MAX_PROMPT_IDS}.")
    return [TokenIds(tuple(item)) if isinstance(item, list) else str(item) for item in items]


class _CompletionChoice:
    def __init__(self, generation: GenerationRequest) -> None:
        self._with_logprobs = generation.top_tokens is not None
        self._echo = ""
        self._offset: int | None = None  # of the next generated token; None until there has been one
        self._unsent: list[tuple[Token, int]] = []

    def whole(self, reply: CollectedReply) -> Json:
        for event in reply.events:
            self._place(event)
        return self._write(reply.text, reply.finished)

    def piece(self, event: Event) -> Json | None:
        self._place(event)
        if isinstance(event, Text):
            return self._write(event.text, None)
        return self._write("", event) if isinstance(event, Finished) else None

    def _place(self, event: Event) -> None:
        """Work out where in the choice's text each token begins."""
        if isinstance(event, Text) and self._offset is None:
            self._echo += event.text
        elif isinstance(event, PromptScores):
            self._unsent += _align(event.tokens, self._echo)
        elif isinstance(event, Token):
            start = len(self._echo) if self._offset is None else self._offset
            self._unsent.append((event, start))
            self._offset = start + (0 if event.special else len(event.text))

    def _write(self, text: str, finished: Finished | None) -> Json:
        placed, self._unsent = self._unsent, []
        logprobs = {
            "tokens": [spelling(token) for token, _ in placed],
            "token_logprobs": [token.logprob for token, _ in placed],
            "top_logprobs": [_likeliest(token) for token, _ in placed],
            "text_offset": [offset for _, offset in placed],
        }
        return {
            "text": text,
            "logprobs": logprobs if self._with_logprobs else None,
            "finish_reason": finished and finish_reason(finished),
        }


def _align(tokens: Sequence[Token], text: str) -> list[tuple[Token, int]]:
    """A tokenizer may add what the text does not have: a start token, or a space before the first word."""
    encoded = text.encode()
    placed = []
    byte = character = 0
    for token in tokens:
        is_mid_character = byte < len(encoded) and _continues(encoded[byte])
        placed.append((token, character - is_mid_character))
        own = token.text.encode() if token.special else bytes(token.utf8)
        found = next(form for form in (own, own.removeprefix(b" "), b"") if encoded.startswith(form, byte))
        byte += len(found)
        character += sum(not _continues(value) for value in found)
    return placed


def _continues(utf8_byte: int) -> bool:
    return utf8_byte & 0xC0 == 0x80


def _likeliest(token: Token) -> dict[str, float | None] | None:
    """As OpenAI's, it has the token itself even if that was not among the likeliest."""
    if token.logprob is None:
        return None
    scores: dict[str, float | None] = {}
    for one in (*token.alternatives, token):
        scores.setdefault(spelling(one), one.logprob)
    return scores
