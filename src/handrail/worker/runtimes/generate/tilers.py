"""How each family of models wants its pictures.

transformers' processor decides every size, frame and word. It is given one picture at a time, so a long
or large video is never in memory at its own size.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from handrail.core.requests import Media, Modality
from handrail.engine.engine import TooLongError
from handrail.engine.models import TileEncoder
from handrail.engine.visual import Visual
from handrail.media.budget import PixelBudget
from handrail.media.records import Picture
from handrail.media.shapes import check_aspect_ratio
from handrail.worker.runtimes.generate.pixel_reader import PixelReader
from handrail.worker.runtimes.generate.preparation import IsCancelled
from handrail.worker.runtimes.generate.tokens import TextEncoder

_AS_TENSORS = {"input_data_format": "channels_first", "return_tensors": "pt"}


class PromptVisual(Visual):
    def __init__(self, digest: bytes, tiles: list[Tensor], layout: Tensor, text: str) -> None:
        super().__init__(digest, tiles, layout)
        self.text = text  # what the placeholder in the prompt becomes


_Tiled = tuple[list[Tensor], Tensor, str]  # the tiles, layout and text of a PromptVisual


class Tiler:
    def __init__(self, text: TextEncoder, encoder: TileEncoder, reader: PixelReader) -> None:
        self._processor = text.processor
        self._context_tokens = text.context_tokens
        self._encoder = encoder
        self._reader = reader

    def marker(self, media: Media) -> str:
        is_video = media.modality is Modality.VIDEO
        return str(self._processor.video_token if is_video else self._processor.image_token)

    def tile(
        self, media: Media, digest: bytes, budget: PixelBudget, is_cancelled: IsCancelled
    ) -> PromptVisual:
        if media.modality is Modality.VIDEO:
            return PromptVisual(digest, *self._tile_video(media, budget, is_cancelled))
        picture = self._reader.decoders.read_image(media.data, is_cancelled)
        budget.spend(picture.width, picture.height)
        tile = self._tile_as_smolvlm if hasattr(self._processor, "fake_image_token") else self._tile_as_llava
        return PromptVisual(digest, *tile(picture, media.one_tile))

    def _tile_as_smolvlm(self, picture: Picture, one_tile: bool) -> _Tiled:
        splitting = {"do_image_splitting": False} if one_tile else {}
        processed = self._processor.image_processor(
            [[_channels_first(picture)]], return_row_col_info=True, **splitting, **_AS_TENSORS
        )
        tiles = list(processed["pixel_values"][0])
        layout = self._encoder.layout(len(tiles), picture.height, picture.width)
        return tiles, layout, self._processor.replace_image_token(processed, 0)

    def _tile_as_llava(self, picture: Picture, one_tile: bool) -> _Tiled:
        check_aspect_ratio(picture.width, picture.height)
        pixels = self._processor.image_processor([_channels_first(picture)], **_AS_TENSORS)["pixel_values"]
        tiles = list(pixels.flatten(end_dim=-4))  # LLaVA-NeXT's first is its overview
        tiles = tiles[:1] if one_tile else tiles
        layout = self._encoder.layout(len(tiles), picture.height, picture.width)
        return tiles, layout, self._processor.image_token * len(layout)

    def _tile_video(self, media: Media, budget: PixelBudget, is_cancelled: IsCancelled) -> _Tiled:
        choose = partial(self._choose_frames, media)
        with self._reader.read_video(media, choose, budget, is_cancelled) as (frames, metadata):
            tiles = list(map(self._tile_frame, frames))
        text = self._processor.replace_video_token({"video_metadata": [metadata]}, 0)
        return tiles, self._encoder.layout(len(tiles), metadata.height, metadata.width), text

    def _choose_frames(self, media: Media, metadata: Any) -> list[int]:
        sampler = self._processor.video_processor
        most = media.max_frames or min(sampler.num_frames, self._reader.decoders.limits.max_frames)
        chosen: list[int] = sampler.sample_frames(metadata, most, media.fps).tolist()
        if len(chosen) * self._encoder.tile_tokens >= self._context_tokens:
            overflow = f"{len(chosen)} frames overflow the context of {self._context_tokens} tokens"
            raise TooLongError(f"The video needs a lower max_frames: its {overflow}.")
        return chosen

    def _tile_frame(self, picture: Picture) -> Tensor:
        video = [_channels_first(picture)[None]]
        tile: Tensor = self._processor.video_processor(video, do_sample_frames=False, **_AS_TENSORS)[
            "pixel_values"
        ][0, 0]
        return tile


def _channels_first(picture: Picture) -> Tensor:
    pixels = torch.frombuffer(bytearray(picture.rgb), dtype=torch.uint8)
    return pixels.view(picture.height, picture.width, 3).permute(2, 0, 1)
