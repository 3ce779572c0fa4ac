"""From a prompt with images and videos to a model's inputs. The processor is given pixels, never a URL."""

import copy
import functools
import threading
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from handrail.core import limits
from handrail.core.errors import HandrailError
from handrail.core.requests import Media, Modality
from handrail.inputs.generation import media_of
from handrail.media.budget import PixelBudget
from handrail.media.shapes import check_aspect_ratio
from handrail.worker.runtimes.generate.pixel_reader import PixelReader
from handrail.worker.runtimes.generate.preparation import IsCancelled, Preparation, slot
from handrail.worker.runtimes.generate.tokens import TextEncoder

# What each family of processors calls cutting an image into tiles.
_TILING_SWITCHES = ("crop_to_patches", "do_image_splitting", "do_pan_and_scan")


class MediaProcessor:
    """Any thread may use it."""

    def __init__(self, text: TextEncoder, reader: PixelReader) -> None:
        self._text = text
        # A processor sets padding on its tokenizer, which must not happen under another thread's feet.
        self._processor = copy.deepcopy(text.processor)
        self._lock = threading.Lock()
        self._reader = reader

    def build(self, preparation: Preparation, held: ExitStack) -> dict[str, Any]:
        """Close `held` when the inputs are no longer needed."""
        self._check_details(media_of(preparation.request))
        text = self._text.text_of(preparation)
        adds_special = self._text.adds_special_tokens(preparation.request, text)
        with self._reader.fetch(preparation) as media:
            held.enter_context(slot(self._reader.pixel_slots, preparation.is_cancelled))
            return self._process(text, adds_special, self._decode(media, preparation.is_cancelled))

    def _check_details(self, media: list[Media]) -> None:
        details = {item.one_tile for item in media if item.modality is Modality.IMAGE}
        if True in details and self._untiled is None:
            raise HandrailError("This model's processor has no way to honour detail 'low'.")
        if len(details) > 1 and self._untiled:
            raise HandrailError("With this model, detail 'low' must be set on all of the images or on none.")

    def _process(self, text: str, add_special_tokens: bool, arguments: dict[str, Any]) -> dict[str, Any]:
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

    def _decode(self, media: list[Media], is_cancelled: IsCancelled) -> dict[str, Any]:
        budget = PixelBudget(limits.MAX_FALLBACK_PIXEL_BYTES, self._reader.decoders.limits)
        images, videos = [], []
        for item in media:
            if item.modality is Modality.VIDEO:
                videos.append(self._read_video(item, budget, is_cancelled))
                continue
            picture = self._reader.decoders.read_image(item.data, is_cancelled)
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
        self, media: Media, budget: PixelBudget, is_cancelled: IsCancelled
    ) -> tuple[torch.Tensor, VideoMetadata]:
        choose = functools.partial(self._choose_frames, media)
        with self._reader.read_video(media, choose, budget, is_cancelled) as (pictures, metadata):
            frames = np.empty((len(metadata.frames_indices), metadata.height, metadata.width, 3), np.uint8)
            for frame, picture in zip(frames, pictures, strict=True):
                frame[:] = np.frombuffer(picture.rgb, np.uint8).reshape(frame.shape)
        return torch.from_numpy(frames).permute(0, 3, 1, 2), metadata

    def _choose_frames(self, media: Media, metadata: Any) -> list[int]:
        """Samplers disagree on what a rate and a count mean together, so ask only for the default."""
        check_aspect_ratio(metadata.width, metadata.height)
        sampler, total = self._processor.video_processor, metadata.total_num_frames
        most = self._reader.decoders.limits.max_frames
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
