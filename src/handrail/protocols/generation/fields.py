"""Reads a body strictly: an option is within its bounds, or it is an error that names it."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, inspect
from starlette.requests import Request

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import (
    MAX_CHOICES,
    MAX_DOCUMENT_DEPTH,
    MAX_STOP_STRINGS,
    MAX_TOP_TOKENS,
)
from handrail.inputs.generation import (
    ADDITIVE_PENALTY,
    MAX_STOP_CHARACTERS,
    MAX_STOP_TOKENS,
    PROBABILITY,
    REPETITION_PENALTY,
    SEED,
    TEMPERATURE,
    TOKEN_COUNT,
    TOKEN_ID,
)
from handrail.inputs.json_text import as_utf8, is_too_deep, parse_json
from handrail.protocols.bodies import read_body

_T = TypeVar("_T")

NonEmpty = Annotated[str, Meta(min_length=1)]
TokenCount = Annotated[int, Meta(**TOKEN_COUNT)]
ChoiceCount = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
TopTokenCount = Annotated[int, Meta(ge=0, le=MAX_TOP_TOKENS)]
Temperature = Annotated[float, Meta(**TEMPERATURE)]
TopK = Annotated[int, Meta(ge=0)]
Probability = Annotated[float, Meta(**PROBABILITY)]
RepetitionPenalty = Annotated[float, Meta(**REPETITION_PENALTY)]
AdditivePenalty = Annotated[float, Meta(**ADDITIVE_PENALTY)]
Seed = Annotated[int, Meta(**SEED)]
StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARACTERS)]
StopStrings = Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)]
TokenId = Annotated[int, Meta(**TOKEN_ID)]
StopTokens = Annotated[tuple[TokenId, ...], Meta(max_length=MAX_STOP_TOKENS)]

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_describe: Callable[[Any], inspect.Type] = cache(inspect.type_info)


class Strict(msgspec.Struct, forbid_unknown_fields=True):
    """A part of a request in which an option we do not know is an error."""


class Relayed(Strict, kw_only=True):
    """A message, part, tool or call, which clients and gateways mark with notes for other providers.

    The model is shown none of these. Its prefix cache needs no hints.
    """

    cache_control: Any = None
    prompt_cache_breakpoint: Any = None
    provider_specific_fields: Any = None
    extra_content: Any = None


async def read_object(request: Request) -> dict[str, Any]:
    """The body, as a JSON object in which every string can be encoded again."""
    body = as_utf8(await read_body(request))
    data = parse_json(body, request.scope["limits"].max_json_depth)
    if not isinstance(data, dict):
        raise HandrailError("The body must be a JSON object.")
    if _SURROGATE_ESCAPE.search(body):
        try:
            msgspec.json.encode(data)
        except UnicodeError as error:
            raise HandrailError("The body holds half of a surrogate pair, which is no character.") from error
    return data


def convert(data: object, shape: type[_T]) -> _T:
    """A field that is null counts as absent, at any depth."""
    try:
        return msgspec.convert(_without_nulls(data, _describe(shape)), shape, str_keys=True)
    except msgspec.ValidationError as error:
        problem = str(error).replace("Object contains unknown field", "Unsupported field")
        raise HandrailError(f"Invalid request: {problem}.") from error


def _without_nulls(data: object, shape: inspect.Type) -> object:
    """Only among a struct's fields: in a schema or a template's arguments, null is a value."""
    for kind in shape.types if isinstance(shape, inspect.UnionType) else (shape,):
        if isinstance(data, list) and isinstance(kind, inspect.CollectionType):
            return [_without_nulls(one, kind.item_type) if isinstance(one, dict) else one for one in data]
        if not (isinstance(data, dict) and isinstance(kind, inspect.StructType)):
            continue
        if kind.tag is None or kind.tag == data.get(kind.tag_field):
            given = {name: value for name, value in data.items() if value is not None}
            fields = {field.encode_name: field.type for field in kind.fields if field.encode_name in given}
            return given | {name: _without_nulls(given[name], inner) for name, inner in fields.items()}
    return data


def drop_defaults(options: Any, defaults: dict[str, object]) -> Any:
    """Remove options that we lack, but that are set to the value at which they do nothing."""
    if not isinstance(options, dict):
        return options
    for name, default in defaults.items():
        if options.get(name) not in (None, default):
            supported = msgspec.json.encode(default).decode()
            raise HandrailError(f"'{name}' is supported only as {supported}.", ErrorCode.UNSUPPORTED)
    return {name: value for name, value in options.items() if name not in defaults}


def either(first: _T | None, second: _T | None, names: str) -> _T | None:
    """The value of an option that has two spellings."""
    if first is not None and second is not None and first != second:
        raise HandrailError(f"{names} disagree; send one of them.")
    return second if first is None else first


def check_document_depth(text: str, what: str) -> str:
    if is_too_deep(text.encode(errors="surrogatepass"), MAX_DOCUMENT_DEPTH):
        raise HandrailError(f"{what} is nested more than {MAX_DOCUMENT_DEPTH} levels deep.")
    return text


def dump_document(document: object, what: str) -> str:
    """JSON of the client's own design, shallow enough for the worker to compile or render."""
    try:
        text = json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError as error:
        raise HandrailError(f"{what} holds a number that is not finite.") from error
    return check_document_depth(text, what)
