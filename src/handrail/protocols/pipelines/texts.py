"""The texts of a request: how many there may be, and what becomes of one that is too long."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta
from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Embeddings, Scores
from handrail.core.limits import MAX_PIPELINE_CHARACTERS, MAX_PIPELINE_TEXTS
from handrail.core.model import Model
from handrail.core.requests import ClassifyRequest, EmbeddingRequest, RankRequest, Truncation
from handrail.core.streams import ask
from handrail.protocols.generation.fields import NonEmpty, Strict, either

_R = TypeVar("_R", Embeddings, Scores)

TEXT_COUNT = Meta(min_length=1, max_length=MAX_PIPELINE_TEXTS)
OneOrMoreTexts = NonEmpty | Annotated[list[NonEmpty], TEXT_COUNT]
Dimensions = Annotated[int, Meta(ge=1, le=2**20)]
CutLength = Annotated[int, Meta(ge=1, le=2**31 - 1)]

_TRUNCATED_HEADER = b"x-truncated-inputs"


class Truncatable(Strict, kw_only=True):
    """Every route takes both TEI's spellings and vLLM's."""

    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None  # -1: the model's limit
    truncation_side: Literal["left", "right"] | None = None

    def read_truncation(self, *, by_default: bool) -> Truncation | None:
        if (length := self.truncate_prompt_tokens) == 0:
            raise HandrailError("'truncate_prompt_tokens' must be positive, or -1 for the model's limit.")
        cuts = either(self.truncate, True if length else None, "'truncate' and 'truncate_prompt_tokens'")
        direction = self.truncation_direction and self.truncation_direction.lower()
        side = either(direction, self.truncation_side, "'truncation_direction' and 'truncation_side'")
        if not (by_default if cuts is None else cuts):
            return None
        return Truncation(side == "left", None if length == -1 else length)


def read_inputs(given: str | list[str], field: str) -> tuple[str, ...]:
    texts = (given,) if isinstance(given, str) else tuple(given)
    check_characters(texts, f"'{field}'")
    return texts


def check_characters(texts: Iterable[str], subject: str) -> None:
    if (count := sum(map(len, texts))) > MAX_PIPELINE_CHARACTERS:
        message = f"{subject} has {count:,} characters; the limit is {MAX_PIPELINE_CHARACTERS:,}."
        raise HandrailError(message, ErrorCode.TOO_LARGE)


def refuse_token_ids(data: dict[str, Any], field: str) -> None:
    """Clients that send them have used OpenAI's tokenizer, whose ids mean other words here."""
    value = data.get(field)
    while isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, int) and isinstance(data[field], list):
        remedy = "Give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False."
        raise HandrailError(f"'{field}' must be text, not token ids. {remedy}", ErrorCode.UNSUPPORTED)


async def ask_encoder(
    model: Model, request: EmbeddingRequest | RankRequest | ClassifyRequest, expected: type[_R]
) -> _R:
    if isinstance(request, RankRequest):  # the model reads the query once for each text
        check_characters(request.texts + (request.query,) * len(request.texts), "The list of pairs")
    try:
        return await ask(model, request, expected)
    except HandrailError as error:
        if error.code is not ErrorCode.TOO_LONG or request.truncation:
            raise
        raise HandrailError(f'{error.message} Send "truncate": true to cut it.', error.code) from None


def mark_truncated(response: Response, count: int) -> Response:
    if count:
        response.raw_headers.append((_TRUNCATED_HEADER, b"%d" % count))
    return response
