"""Turns a request's files into pixels and samples. transformers would take a string for a URL or a path."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy
from PIL import Image

from handrail.core.base64_input import decode_base64
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import MAX_AUDIO_DURATION_S, MAX_IMAGE_PIXELS, MAX_MEDIA_ITEMS
from handrail.media.decoders import Decoders, Video
from handrail.media.records import Picture
from handrail.media.shapes import check_aspect_ratio
from handrail.runtimes.pipeline.samples import decode_in_child

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class MediaReader:
    """For one request, whose files share the limits."""

    def __init__(self, decoders: Decoders, is_cancelled: Callable[[], bool]) -> None:
        self._decoders = decoders
        self._is_cancelled = is_cancelled
        self._count = 0
        self._pixels = 0
        self._duration_s = 0.0

    def image(self, value: object) -> Image.Image:
        if not isinstance(value, Image.Image):  # one from a form is decoded already
            value = to_image(self._decoders.read_image(self._read(value, "image"), self._is_cancelled))
        check_aspect_ratio(value.width, value.height)
        self._pixels += value.width * value.height
        if self._pixels > MAX_IMAGE_PIXELS:
            message = f"The images of a request may have up to {MAX_IMAGE_PIXELS:,} pixels in all."
            raise HandrailError(message, ErrorCode.TOO_LARGE)
        return value

    def sound(self, value: object, rate_hz: int) -> Any:
        left_s = MAX_AUDIO_DURATION_S - self._duration_s
        data = decode_in_child(self._read(value, "audio"), rate_hz, int(left_s * rate_hz))
        samples = numpy.frombuffer(bytearray(data), numpy.float32)
        if not numpy.isfinite(samples).all():
            raise HandrailError("The audio holds samples that are not finite.")
        self._duration_s += len(samples) / rate_hz
        return samples

    def video(self, value: object) -> AbstractContextManager[Video]:
        return self._decoders.open_video(self._read(value, "video"), self._is_cancelled)

    def _read(self, value: object, noun: str) -> bytes:
        self._count += 1
        if self._count > MAX_MEDIA_ITEMS:
            raise HandrailError(f"A request may hold up to {MAX_MEDIA_ITEMS} files.", ErrorCode.TOO_LARGE)
        if isinstance(value, bytes):
            return value
        advice = f"Send the {noun} as the body, as base64 or as a data URL; URLs and paths are not read."
        if not isinstance(value, str):
            raise HandrailError(advice)
        text = value[header.end() :] if (header := _DATA_URL.match(value)) else value
        try:
            return decode_base64(text)
        except ValueError as error:
            raise HandrailError(advice) from error


def to_image(picture: Picture) -> Image.Image:
    check_aspect_ratio(picture.width, picture.height)
    return Image.frombytes("RGB", (picture.width, picture.height), bytes(picture.rgb))


def each(inputs: object) -> list[Any]:
    if inputs == []:
        raise HandrailError("'inputs' is an empty list.")
    return inputs if isinstance(inputs, list) else [inputs]
