"""Images and videos in a request. A URL is passed on: only the worker fetches, behind its guard."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta

from handrail.core.errors import HandrailError
from handrail.core.generation_input import read_media
from handrail.core.limits import MAX_MEDIA_ITEMS, MAX_SAMPLED_FRAMES
from handrail.core.requests import Media, Message, Modality

Detail = Literal["auto", "low", "high"]
FrameRate = Annotated[float, Meta(gt=0, le=1000)]
FrameCount = Annotated[int, Meta(ge=1, le=MAX_SAMPLED_FRAMES)]


def read_image(source: str, detail: Detail | None = None) -> Media:
    return replace(read_media(Modality.IMAGE, source), one_tile=detail == "low")


def read_video(source: str, fps: float | None, max_frames: int | None) -> Media:
    return replace(read_media(Modality.VIDEO, source), fps=fps, max_frames=max_frames)


def count_media(messages: Sequence[Message]) -> int:
    return sum(isinstance(part, Media) for message in messages for part in message.parts)


def check_chat(messages: Sequence[Message]) -> tuple[Message, ...]:
    if not messages:
        raise HandrailError("The request has no messages.")
    if (count := count_media(messages)) > MAX_MEDIA_ITEMS:
        raise HandrailError(f"The request has {count} images and videos; the limit is {MAX_MEDIA_ITEMS}.")
    return tuple(messages)
