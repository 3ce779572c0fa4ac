"""Images and videos in a request. A URL is passed on: only the worker fetches, behind its guard."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta

from handrail.core.base64_input import decode_base64
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import MAX_MEDIA_ITEMS, MAX_SAMPLED_FRAMES
from handrail.core.requests import Media, Message, Modality

Detail = Literal["auto", "low", "high"]
FrameRate = Annotated[float, Meta(gt=0, le=1000)]
FrameCount = Annotated[int, Meta(ge=1, le=MAX_SAMPLED_FRAMES)]

_URL_SCHEME = re.compile(r"\s*([a-zA-Z][a-zA-Z0-9+.-]{0,15}):")
_FETCHED_SCHEMES = ("http", "https", "file")


def read_image(source: str, detail: Detail | None = None) -> Media:
    return replace(_read(Modality.IMAGE, source), one_tile=detail == "low")


def read_video(source: str, fps: float | None, max_frames: int | None) -> Media:
    return replace(_read(Modality.VIDEO, source), fps=fps, max_frames=max_frames)


def count_media(messages: Sequence[Message]) -> int:
    return sum(isinstance(part, Media) for message in messages for part in message.parts)


def check_chat(messages: Sequence[Message]) -> tuple[Message, ...]:
    if not messages:
        raise HandrailError("The request has no messages.")
    if (count := count_media(messages)) > MAX_MEDIA_ITEMS:
        raise HandrailError(f"The request has {count} images and videos; the limit is {MAX_MEDIA_ITEMS}.")
    return tuple(messages)


def _read(modality: Modality, source: str) -> Media:
    """A URL, or base64 with or without a data URL's header, line breaks, padding or URL-safe letters."""
    if scheme := _URL_SCHEME.match(source):
        if scheme[1].lower() in _FETCHED_SCHEMES:
            return Media(modality, b"", url=source.strip())
        header, _, source = source.partition(",")
        if scheme[1].lower() != "data" or not header.lower().endswith(";base64"):
            message = f"The {modality.value} must be a base64 data URL, or an http, https or file URL."
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
    try:
        return Media(modality, decode_base64(source))
    except ValueError as error:
        raise HandrailError(f"The {modality.value} is neither a URL nor valid base64.") from error
