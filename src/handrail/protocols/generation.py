"""What the generation protocols share: strict options, chat messages with inline media, and whole replies."""

import binascii
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event, Finished, Text
from handrail.core.limits import MAX_MEDIA_ITEMS, MAX_STOP_STRINGS
from handrail.core.requests import Media, Message, Modality

_T = TypeVar("_T")

TokenCount = Annotated[int, Meta(ge=1)]
Temperature = Annotated[float, Meta(ge=0, le=1e6)]
TopK = Annotated[int, Meta(ge=0)]
TopP = Annotated[float, Meta(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Meta(ge=1e-3, le=1e3)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
StopStrings = Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)]

_URL_SCHEME = re.compile(r"\s*([a-zA-Z][a-zA-Z0-9+.-]{0,15}):")
_URL_SAFE_LETTERS = bytes.maketrans(b"-_", b"+/")


class Strict(msgspec.Struct, forbid_unknown_fields=True):
    """A part of a request in which an option we do not know is an error."""


def convert(data: object, shape: type[_T]) -> _T:
    try:
        return msgspec.convert(data, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem = str(error).replace("Object contains unknown field", "Unsupported field")
        raise HandrailError(f"Invalid request: {problem}.") from error


def drop_defaults(options: Any, defaults: dict[str, object]) -> Any:
    """Remove nulls, and options that we lack but that are set to the value at which they do nothing."""
    if not isinstance(options, dict):
        return options
    for name, default in defaults.items():
        if options.get(name) not in (None, default):
            supported = msgspec.json.encode(default).decode()
            raise HandrailError(f"'{name}' is supported only as {supported}.", ErrorCode.UNSUPPORTED)
    return {name: value for name, value in options.items() if value is not None and name not in defaults}


def decode_media(modality: Modality, source: str) -> Media:
    """Read a base64 data URL or bare base64, with or without line breaks, padding or URL-safe letters."""
    if scheme := _URL_SCHEME.match(source):
        header, _, source = source.partition(",")
        if scheme[1].lower() != "data" or not header.lower().endswith(";base64"):
            message = f"The {modality.value} must be a base64 data URL; other URLs are not fetched."
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
    try:
        letters = source.encode("ascii").translate(_URL_SAFE_LETTERS, b" \t\r\n").rstrip(b"=")
        return Media(modality, binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True))
    except ValueError as error:
        raise HandrailError(f"The {modality.value} is not valid base64.") from error


def check_chat(messages: list[Message]) -> tuple[Message, ...]:
    if not messages:
        raise HandrailError("The request has no messages.")
    media_items = sum(isinstance(part, Media) for message in messages for part in message.parts)
    if media_items > MAX_MEDIA_ITEMS:
        raise HandrailError(
            f"The request has {media_items} images and videos; the limit is {MAX_MEDIA_ITEMS}."
        )
    return tuple(messages)


async def collect(events: AsyncGenerator[Event, None]) -> tuple[str, Finished]:
    pieces = []
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Text):
                pieces.append(event.text)
            elif isinstance(event, Finished):
                return "".join(pieces), event
    raise HandrailError("The generation ended without finishing.", ErrorCode.INTERNAL)
