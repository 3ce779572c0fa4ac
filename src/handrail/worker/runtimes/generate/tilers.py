"""How each family of models wants its pictures.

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
from handrail.engine.engine import TooLongError
from handrail.engine.models import TileEncoder
from handrail.media.budget import PixelBudget
from handrail.media.decoders import Decoders
from handrail.media.records import Picture
from handrail.media.shapes import check_aspect_ratio

_AS_TENSORS = {"input_data_format": "channels_first", "return_tensors": "pt"}


@dataclass(frozen=True, slots=True)
class Tiled:
    text: str  # what the placeholder in the prompt becomes
    tiles: list[Tensor]
    layout: Tensor


class Tiler:
    def __init__(self, processor: Any, encoder: TileEncoder, decoders: Decoders, context_tokens: int) -> None:
        self._processor = processor
        self._encoder = encoder
        self._decoders = decoders
        self._context_tokens = context_tokens
        self.markers: dict[Modality, str] = {Modality.IMAGE: processor.image_token}
        if hasattr(processor, "video_processor"):
            self.markers[Modality.VIDEO] = processor.video_token

    def tile(self, media: Media, budget: PixelBudget, is_cancelled: Callable[[], bool]) -> Tiled:
        if media.modality is Modality.VIDEO:
            return self._tile_video(media, budget, is_cancelled)
        picture = self._decoders.read_image(media.data, is_cancelled)
        budget.spend(picture.width, picture.height)
        if hasattr(self._processor, "fake_image_token"):
            return self._tile_as_smolvlm(picture, media.one_tile)
        return self._tile_as_llava(picture, media.one_tile)

    def _tile_as_smolvlm(self, picture: Picture, one_tile: bool) -> Tiled:
        splitting = {"do_image_splitting": False} if one_tile else {}
        processed = self._processor.image_processor(
            [[_channels_first(picture)]], return_row_col_info=True, **splitting, **_AS_TENSORS
        )
        tiles = list(processed["pixel_values"][0])
        layout = self._encoder.layout(len(tiles), picture.height, picture.width)
        return Tiled(self._processor.replace_image_token(processed, 0), tiles, layout)

    def _tile_as_llava(self, picture: Picture, one_tile: bool) -> Tiled:
        check_aspect_ratio(picture.width, picture.height)
        pixels = self._processor.image_processor([_channels_first(picture)], **_AS_TENSORS)["pixel_values"]
        tiles = list(pixels.flatten(end_dim=-4))  # LLaVA-NeXT's first is its overview
        tiles = tiles[:1] if one_tile else tiles
        layout = self._encoder.layout(len(tiles), picture.height, picture.width)
        return Tiled(self._processor.image_token * len(layout), tiles, layout)

    def _tile_video(self, media: Media, budget: PixelBudget, is_cancelled: Callable[[], bool]) -> Tiled:
        with self._decoders.open_video(media.data, is_cancelled) as video:
            facts = video.facts
            metadata = VideoMetadata(
                facts.frame_count, facts.fps, facts.width, facts.height, facts.duration_s
            )
            sampler = self._processor.video_processor
            most = media.max_frames or min(sampler.num_frames, self._decoders.limits.max_frames)
            chosen = sampler.sample_frames(metadata, most, media.fps)
            if len(chosen) * self._encoder.tile_tokens >= self._context_tokens:
                overflow = f"{len(chosen)} frames overflow the context of {self._context_tokens} tokens"
                raise TooLongError(f"The video needs a lower max_frames: its {overflow}.")
            budget.spend(facts.width, facts.height, len(chosen))
            metadata.frames_indices = chosen.tolist()
            tiles = [self._tile_frame(frame) for frame in video.frames(metadata.frames_indices)]
        text = self._processor.replace_video_token({"video_metadata": [metadata]}, 0)
        return Tiled(text, tiles, self._encoder.layout(len(tiles), facts.height, facts.width))

    def _tile_frame(self, picture: Picture) -> Tensor:
        video = [_channels_first(picture)[None]]
        tile: Tensor = self._processor.video_processor(video, do_sample_frames=False, **_AS_TENSORS)[
            "pixel_values"
        ][0, 0]
        return tile


def _channels_first(picture: Picture) -> Tensor:
    pixels = torch.frombuffer(bytearray(picture.rgb), dtype=torch.uint8)
    return pixels.view(picture.height, picture.width, 3).permute(2, 0, 1)
