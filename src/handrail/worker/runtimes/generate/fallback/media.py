"""From a prompt with images and videos to a model's inputs. The processor is given pixels, never a URL."""

import copy
import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from handrail.core import limits
from handrail.core.errors import HandrailError
from handrail.core.requests import Media, Modality
from handrail.media.budget import PixelBudget
from handrail.media.decoders import Decoders
from handrail.media.shapes import check_aspect_ratio

# What each family of processors calls cutting an image into tiles.
_TILING_SWITCHES = ("crop_to_patches", "do_image_splitting", "do_pan_and_scan")


class MediaProcessor:
    """Any thread may use it."""

    def __init__(self, processor: Any, decoders: Decoders) -> None:
        # A processor sets padding on its tokenizer, which must not happen under another thread's feet.
        self._processor = copy.deepcopy(processor)
        self._lock = threading.Lock()
        self._decoders = decoders

    def check(self, media: list[Media]) -> None:
        """Refuses what can be refused before anything is fetched."""
        takes_video = hasattr(self._processor, "video_processor")
        if not takes_video and any(item.modality is Modality.VIDEO for item in media):
            raise HandrailError("This model reads text and images, but the request has a video.")
        details = {item.one_tile for item in media if item.modality is Modality.IMAGE}
        if True in details and self._untiled is None:
            raise HandrailError("This model's processor has no way to honour detail 'low'.")
        if len(details) > 1 and self._untiled:
            raise HandrailError("With this model, detail 'low' must be set on all of the images or on none.")

    def process(
        self, text: str, media: list[Media], is_cancelled: Callable[[], bool], *, add_special_tokens: bool
    ) -> dict[str, Any]:
        arguments = self._decode(media, is_cancelled)
        try:
            with self._lock:
                return dict(
                    self._processor(
                        text=[text], add_special_tokens=add_special_tokens, return_tensors="pt", **arguments
                    )
                )
        except ValueError as error:
            # Not logged, as it may quote the prompt.
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise HandrailError(f"The model's processor refused the prompt: {cause}.") from error

    def _decode(self, media: list[Media], is_cancelled: Callable[[], bool]) -> dict[str, Any]:
        budget = PixelBudget(limits.MAX_FALLBACK_PIXEL_BYTES, self._decoders.limits)
        images, videos = [], []
        for item in media:
            if item.modality is Modality.VIDEO:
                videos.append(self._read_video(item, budget, is_cancelled))
                continue
            picture = self._decoders.read_image(item.data, is_cancelled)
            check_aspect_ratio(picture.width, picture.height)
            budget.spend(picture.width, picture.height)
            images.append(Image.frombytes("RGB", (picture.width, picture.height), picture.rgb))
        arguments: dict[str, Any] = {}
        if images:
            untiled = self._untiled if any(item.one_tile for item in media) else None
            arguments |= {"images": [images], "images_kwargs": dict(untiled or {})}
        if videos:
            arguments["videos"] = [[frames for frames, _ in videos]]
            arguments["videos_kwargs"] = {
                "video_metadata": [metadata for _, metadata in videos],
                "do_sample_frames": False,
                "input_data_format": "channels_first",
            }
        return arguments

    def _read_video(
        self, media: Media, budget: PixelBudget, is_cancelled: Callable[[], bool]
    ) -> tuple[torch.Tensor, VideoMetadata]:
        with self._decoders.open_video(media.data, is_cancelled) as video:
            facts = video.facts
            metadata = VideoMetadata(
                facts.frame_count, facts.fps, facts.width, facts.height, facts.duration_s
            )
            metadata.frames_indices = indices = _choose_frames(
                self._processor.video_processor, metadata, media, self._decoders.limits.max_frames
            )
            check_aspect_ratio(facts.width, facts.height)
            budget.spend(facts.width, facts.height, len(indices))
            frames = np.empty((len(indices), facts.height, facts.width, 3), np.uint8)
            for frame, picture in zip(frames, video.frames(indices), strict=True):
                frame[:] = np.frombuffer(picture.rgb, np.uint8).reshape(frame.shape)
        return torch.from_numpy(frames).permute(0, 3, 1, 2), metadata

    @functools.cached_property
    def _untiled(self) -> dict[str, bool] | None:
        """The options under which every image is one tile of a fixed size, if there are any."""
        images = self._processor.image_processor
        options = {name: False for name in _TILING_SWITCHES if hasattr(images, name)}
        small, large = (
            images([Image.new("RGB", size)], return_tensors="pt", **options).get("pixel_values")
            for size in ((64, 64), (1500, 1000))
        )
        is_fixed = small is not None and small.shape == large.shape
        return options if is_fixed and small.shape[:-3].numel() == 1 else None


def _choose_frames(sampler: Any, metadata: Any, media: Media, most: int) -> list[int]:
    """Samplers disagree on what a rate and a count mean together, so one is asked only for its default."""
    total = metadata.total_num_frames
    if media.fps is None and media.max_frames is None:
        # It fails if it has no default, or if the clip is shorter than it expects.
        with suppress(TypeError, ValueError, ZeroDivisionError):
            chosen = sorted(min(int(index), total - 1) for index in sampler.sample_frames(metadata))
            if 0 < len(chosen) <= most:
                return chosen
    rate = media.fps or getattr(sampler, "fps", None)
    cap = media.max_frames or getattr(sampler, "max_frames", None) or getattr(sampler, "num_frames", None)
    count = round(min(rate * metadata.duration if rate else total, cap or total, total, most))
    return [int(index) for index in np.linspace(0, total - 1, max(count, 1))]
