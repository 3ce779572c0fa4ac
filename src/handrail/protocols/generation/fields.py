"""Reads a body strictly: an option is within its bounds, or it is an error that names it."""

import json
import marshal
import re
from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, inspect

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import (
    MAX_CHOICES,
    MAX_DOCUMENT_DEPTH,
    MAX_TOP_TOKENS,
)
from handrail.inputs.json_text import as_utf8, check_counts, is_too_deep, parse_json
from handrail.protocols.http import Request
from handrail.protocols.offload import MAX_INLINE_BYTES, offload

_T = TypeVar("_T")

NonEmpty = Annotated[str, Meta(min_length=1)]
TokenCount = Annotated[int, Meta(ge=1)]
ChoiceCount = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
TopTokenCount = Annotated[int, Meta(ge=0, le=MAX_TOP_TOKENS)]
Effort = Annotated[str, Meta(pattern=r"^[\w-]{1,32}\Z")]  # each family of models has its own levels
TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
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


class _LargeBody(dict[str, Any]):
    size_bytes: int


async def read_object(request: Request) -> dict[str, Any]:
    """The body, as a JSON object in which every string can be encoded again. Hand it to `interpret`."""
    body, max_depth = request.body, request.limits.max_json_depth
    data = await offload(len(body), _parse_object, body, max_depth)
    if len(body) > MAX_INLINE_BYTES:
        data = _LargeBody(data)
        data.size_bytes = len(body)
    return data


async def interpret(data: dict[str, Any], work: Callable[[], _T]) -> _T:
    """Does the work that makes a request of a body: off the event loop, if that was large."""
    return await offload(data.size_bytes, work) if isinstance(data, _LargeBody) else work()


def _parse_object(body: bytes, max_depth: int) -> dict[str, Any]:
    body = as_utf8(body)
    data = parse_json(body, max_depth, bounded=True)
    if not isinstance(data, dict):
        raise HandrailError("The body must be a JSON object.")
    starts = range(0, len(body), MAX_INLINE_BYTES)
    if any(_SURROGATE_ESCAPE.search(body, at, at + MAX_INLINE_BYTES + 3) for at in starts):
        try:
            _encode_strings(data)
        except UnicodeError as error:
            raise HandrailError("The body holds half of a surrogate pair, which is no character.") from error
    return data


def _encode_strings(value: object) -> None:
    if isinstance(value, str):
        value.encode()
    elif isinstance(value, list | dict):
        for item in chain(value, value.values()) if isinstance(value, dict) else value:
            _encode_strings(item)


def convert(data: object, shape: type[_T], *, from_text: bool = False) -> _T:
    """A field that is null counts as absent, at any depth. `from_text`: numbers and booleans are strings."""
    try:
        given = _without_nulls(data, _describe(shape))
        return msgspec.convert(given, shape, strict=not from_text, str_keys=True)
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


def check_document(text: str, what: str) -> str:
    if is_too_deep(encoded := text.encode(errors="surrogatepass"), MAX_DOCUMENT_DEPTH):
        raise HandrailError(f"{what} is nested more than {MAX_DOCUMENT_DEPTH} levels deep.")
    if len(encoded) > MAX_INLINE_BYTES:
        check_counts(encoded, what)
    return text


def dump_document(document: Any, what: str) -> str:
    """JSON of the client's own design, shallow enough for the worker to compile or render."""
    # The quick encoder holds the GIL throughout, and `marshal` is the quickest measure of a document.
    is_small = len(marshal.dumps(document)) <= 4 * MAX_INLINE_BYTES
    try:
        text = _ENCODER.encode(document) if is_small else "".join(_ENCODER.iterencode(document))
    except ValueError as error:
        raise HandrailError(f"{what} holds a number that is not finite.") from error
    return check_document(text, what)
