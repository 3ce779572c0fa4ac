"""Images and videos in a request. A URL is passed on: only the worker fetches, behind its guard."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import MAX_MESSAGES
from handrail.core.requests import Media, Message, Modality
from handrail.inputs.generation import read_media

Detail = Literal["auto", "low", "high", "original"]  # all but "low" get the most that the model can see
FrameRate = Annotated[float, Meta(gt=0, le=1000)]
FrameCount = Annotated[int, Meta(ge=1)]


def read_image(source: str, detail: Detail | None = None) -> Media:
    return replace(read_media(Modality.IMAGE, source), one_tile=detail == "low")


def read_video(source: str, fps: float | None, max_frames: int | None) -> Media:
    return replace(read_media(Modality.VIDEO, source), fps=fps, max_frames=max_frames)


def check_chat(messages: Sequence[Message]) -> tuple[Message, ...]:
    if not messages:
        raise HandrailError("The request has no messages.")
    if len(messages) > MAX_MESSAGES:
        message = f"The chat has {len(messages)} messages; the limit is {MAX_MESSAGES}."
        raise HandrailError(message, ErrorCode.TOO_LONG)
    return tuple(messages)
