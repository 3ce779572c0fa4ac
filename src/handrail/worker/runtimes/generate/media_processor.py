"""From a prompt with images and videos to a model's inputs. The processor is given pixels, never a URL."""

import copy
import functools
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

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
from handrail.worker.runtimes.generate.preparation import IsCancelled, Preparation
from handrail.worker.runtimes.generate.tokens import TextEncoder

# What each family of processors calls cutting an image into tiles.
_TILING_SWITCHES = ("crop_to_patches", "do_image_splitting", "do_pan_and_scan")


class Clip(NamedTuple):
    frames: torch.Tensor  # uint8 [frames, 3, height, width]
    metadata: VideoMetadata


class _PrivateProcessor:
    """A processor sets padding on its tokenizer, which must not happen under another thread's feet."""

    def __init__(self, processor: Any) -> None:
        self._shared, self._lock = processor, threading.Lock()
        self._copy: Any = None

    def __call__(self, **arguments: Any) -> dict[str, Any]:
        with self._lock:
            if self._copy is None:
                self._copy = copy.deepcopy(self._shared)
            return dict(self._copy(**arguments))


class MediaProcessor:
    """Any thread may use it."""

    def __init__(self, processor: Any, reader: PixelReader) -> None:
        self.processor = processor
        # One call for a whole video takes seconds, which a picture must not wait for.
        self._for_images, self._for_videos = _PrivateProcessor(processor), _PrivateProcessor(processor)
        self.reader = reader

    def build(self, encoder: TextEncoder, preparation: Preparation, held: ExitStack) -> dict[str, Any]:
        """A whole prompt's inputs to generate(). Close `held` when they are no longer needed."""
        self.check_details(media_of(preparation.request))
        text = encoder.text_of(preparation)
        adds_special = encoder.adds_special_tokens(preparation.request, text)
        with self.reader.fetch(preparation) as media:
            held.enter_context(self.reader.pixel_slots.hold(preparation, media))
            budget = PixelBudget(limits.MAX_FALLBACK_PIXEL_BYTES, self.reader.decoders.limits)
            decoded = [self.decode(item, budget, preparation.is_cancelled) for item in media]
            one_tile = any(item.one_tile for item in media)
            return self.process(text, decoded, one_tile=one_tile, add_special_tokens=adds_special)

    def check_details(self, media: list[Media]) -> None:
        details = {item.one_tile for item in media if item.modality is Modality.IMAGE}
        if True in details and self._untiled is None:
            raise HandrailError("This model's processor has no way to honour detail 'low'.")
        if len(details) > 1 and self._untiled:
            raise HandrailError("With this model, detail 'low' must be set on all of the images or on none.")

    def decode(self, media: Media, budget: PixelBudget, is_cancelled: IsCancelled) -> Image.Image | Clip:
        if media.modality is Modality.VIDEO:
            return self._read_video(media, budget, is_cancelled)
        picture = self.reader.decoders.read_image(media.data, is_cancelled)
        if dict(getattr(self.processor.image_processor, "size", None) or {}).keys() != {"longest_edge"}:
            check_aspect_ratio(picture.width, picture.height)  # its short side may be stretched
        budget.spend(picture.width, picture.height)
        return Image.frombytes("RGB", (picture.width, picture.height), picture.rgb)

    def process(
        self, text: str, decoded: Sequence[Image.Image | Clip], *, one_tile: bool = False, **options: bool
    ) -> dict[str, Any]:
        arguments: dict[str, Any] = {"add_special_tokens": False, **options}
        if images := [one for one in decoded if not isinstance(one, Clip)]:
            arguments |= {"images": [images], "images_kwargs": dict(self._untiled or {}) if one_tile else {}}
        if clips := [one for one in decoded if isinstance(one, Clip)]:
            arguments["videos"] = [[clip.frames for clip in clips]]
            arguments["videos_kwargs"] = {
                "video_metadata": [copy.deepcopy(clip.metadata) for clip in clips],  # some pad its indices
                "do_sample_frames": False,
                "input_data_format": "channels_first",
            }
        private = self._for_videos if clips else self._for_images
        try:
            return private(text=[text], return_tensors="pt", **arguments)
        except ValueError as error:
            # Not logged, as it may quote the prompt.
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise HandrailError(f"The model's processor refused the prompt: {cause}.") from error

    def _read_video(self, media: Media, budget: PixelBudget, is_cancelled: IsCancelled) -> Clip:
        choose = functools.partial(self._choose_frames, media)
        with self.reader.read_video(media, choose, budget, is_cancelled) as (pictures, metadata):
            frames = np.empty((len(metadata.frames_indices), metadata.height, metadata.width, 3), np.uint8)
            for frame, picture in zip(frames, pictures, strict=True):
                frame[:] = np.frombuffer(picture.rgb, np.uint8).reshape(frame.shape)
        return Clip(torch.from_numpy(frames).permute(0, 3, 1, 2), metadata)

    def _choose_frames(self, media: Media, metadata: Any) -> list[int]:
        """Samplers disagree on what a rate and a count mean together, so ask only for the default."""
        check_aspect_ratio(metadata.width, metadata.height)
        sampler, total = self.processor.video_processor, metadata.total_num_frames
        most = self.reader.decoders.limits.max_frames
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
        images = self.processor.image_processor
        options = {name: False for name in _TILING_SWITCHES if hasattr(images, name)}
        small, large = (
            images([Image.new("RGB", size)], return_tensors="pt", **options).get("pixel_values")
            for size in ((64, 64), (1500, 1000))
        )
        is_fixed = small is not None and small.shape == large.shape
        return options if is_fixed and small.shape[:-3].numel() == 1 else None
