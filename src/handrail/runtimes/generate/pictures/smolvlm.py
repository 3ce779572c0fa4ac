"""Images and videos as SmolVLM sees them: tiles of pixels, and the text that stands for them in a prompt.

transformers' processor decides every size, frame and word. It is given one picture at a time, so a long
or large video is never in memory at its own size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.video_utils import VideoMetadata

from handrail.core.requests import Media, Modality
from handrail.media.decoders import Decoders
from handrail.media.records import Picture


@dataclass(frozen=True, slots=True)
class Tiled:
    text: str
    tiles: list[Tensor]


class Tiler:
    def __init__(self, processor: Any, decoders: Decoders) -> None:
        self._processor = processor
        self._decoders = decoders
        self.markers: dict[Modality, str] = {
            Modality.IMAGE: processor.image_token,
            Modality.VIDEO: processor.video_token,
        }

    def tile(self, media: Media, is_cancelled: Callable[[], bool]) -> Tiled:
        if media.modality is Modality.IMAGE:
            return self._tile_image(self._decoders.read_image(media.data, is_cancelled))
        with self._decoders.open_video(media.data, is_cancelled) as video:
            facts = video.facts
            metadata = VideoMetadata(
                facts.frame_count, facts.fps, facts.width, facts.height, facts.duration_s
            )
            metadata.frames_indices = self._processor.video_processor.sample_frames(metadata).tolist()
            tiles = [self._tile_frame(frame) for frame in video.frames(metadata.frames_indices)]
        return Tiled(self._processor.replace_video_token({"video_metadata": [metadata]}, 0), tiles)

    def _tile_image(self, picture: Picture) -> Tiled:
        processed = self._processor.image_processor(
            [[_channels_first(picture)]],
            return_row_col_info=True,
            input_data_format="channels_first",
            return_tensors="pt",
        )
        return Tiled(self._processor.replace_image_token(processed, 0), list(processed["pixel_values"][0]))

    def _tile_frame(self, picture: Picture) -> Tensor:
        processed = self._processor.video_processor(
            [_channels_first(picture)[None]],
            do_sample_frames=False,
            input_data_format="channels_first",
            return_tensors="pt",
        )
        tile: Tensor = processed["pixel_values"][0, 0]
        return tile


def _channels_first(picture: Picture) -> Tensor:
    pixels = torch.frombuffer(bytearray(picture.rgb), dtype=torch.uint8)
    return pixels.view(picture.height, picture.width, 3).permute(2, 0, 1)
