"""Turns a request's files into pixels and samples. transformers would fetch any URL, and read any path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
from PIL import Image

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_DECODED_BYTES, past_limit
from handrail.core.phases import Phase
from handrail.core.runtime import Call
from handrail.inputs.base64_text import decode_base64
from handrail.inputs.generation import is_fetched
from handrail.media.budget import PixelBudget
from handrail.media.decoders import Decoders, Video
from handrail.media.fetching import Fetcher
from handrail.media.records import Picture
from handrail.media.shapes import check_aspect_ratio
from handrail.worker.runtimes.handler.images import too_many_pixels
from handrail.worker.runtimes.pipeline.audio_decoder import decode_in_child
from handrail.worker.runtimes.pipeline.call_threads import CallThreads

_SHORT_AUDIO_S = 120


class LongAudioError(Exception):
    """A small file has turned out to hold more samples than a small call may."""


class MediaReader:
    """For one request, whose files share the limits."""

    def __init__(self, decoders: Decoders, fetcher: Fetcher, call: Call, threads: CallThreads) -> None:
        self.limits = decoders.limits
        self.frame_budget = PixelBudget(MAX_DECODED_BYTES, self.limits)
        self._decoders = decoders
        self._call = call
        self._threads = threads
        self._is_cancelled = lambda: call.cancelled
        self._urls = fetcher.for_request(self._is_cancelled)
        self._count = 0
        self._pixels = 0
        self._duration_s = 0.0

    def image(self, value: object) -> Image.Image:
        with self._decoding():
            image = to_image(self._decoders.read_image(self._read(value, "image"), self._is_cancelled))
        self._pixels += image.width * image.height
        if self._pixels > self.limits.max_image_pixels:
            raise too_many_pixels(self.limits)
        return image

    def sound(self, value: object, rate_hz: int) -> Any:
        left_s = self.limits.max_audio_s - self._duration_s
        most_s = min(left_s, _SHORT_AUDIO_S) if self._threads.is_small else left_s
        with self._decoding():
            data = decode_in_child(self._read(value, "audio"), rate_hz, int(most_s * rate_hz))
        if data is None and most_s < left_s:
            raise LongAudioError
        if data is None:
            found = "The request's audio is too long in all"
            raise past_limit(found, self.limits.max_audio_s, "--max-clip-seconds", unit="s")
        samples = numpy.frombuffer(bytearray(data), numpy.float32)
        if not numpy.isfinite(samples).all():
            raise HandrailError("The audio holds samples that are not finite.")
        self._duration_s += len(samples) / rate_hz
        return samples

    @contextmanager
    def video(self, value: object) -> Iterator[Video]:
        with (
            self._decoding(),
            self._decoders.open_video(self._read(value, "video"), self._is_cancelled) as video,
        ):
            yield video

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        self._call.enter(Phase.MEDIA)
        try:
            with self._threads.unlocked():
                yield
        finally:
            self._call.enter(Phase.COMPUTE)

    def _read(self, value: object, noun: str) -> bytes:
        self._count += 1
        if self._count > self.limits.max_media_items:
            raise past_limit(
                "The request has too many files", self.limits.max_media_items, "--max-media-items"
            )
        if isinstance(value, bytes):
            return value
        advice = f"Send the {noun} as the body, as base64, or as a data, http, https or file URL."
        if not isinstance(value, str):
            raise HandrailError(advice)
        if is_fetched(value):
            return self._urls.read(value.strip(), noun)
        try:
            return decode_base64(value)
        except ValueError as error:
            raise HandrailError(advice) from error


def to_image(picture: Picture) -> Image.Image:
    check_aspect_ratio(picture.width, picture.height)
    return Image.frombytes("RGB", (picture.width, picture.height), bytes(picture.rgb))


def each(inputs: object) -> list[Any]:
    if inputs == []:
        raise HandrailError("'inputs' is an empty list.")
    return inputs if isinstance(inputs, list) else [inputs]
