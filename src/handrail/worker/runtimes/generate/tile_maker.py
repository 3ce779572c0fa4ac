"""What the towers on fused layers allow beyond the others, as they encode each tile by itself."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import MAX_DECODED_BYTES
from handrail.core.requests import Media, Modality
from handrail.engine.engine import TooLongError
from handrail.engine.models.pictures import TiledPicture, TileEncoder, Tower
from handrail.engine.models.refusals import refusing_faults
from handrail.media.budget import PixelBudget
from handrail.media.records import Picture
from handrail.worker.runtimes.generate.media_processor import MediaProcessor
from handrail.worker.runtimes.generate.picture_maker import PictureMaker
from handrail.worker.runtimes.generate.preparation import IsCancelled, slot


def choose_maker(media: MediaProcessor, tower: Tower, context_tokens: int) -> PictureMaker:
    """Raises an error with the code UNSUPPORTED for a tower or a processor that fails the proof."""
    if isinstance(tower, TileEncoder):
        return TileMaker(media, tower, context_tokens)
    maker = PictureMaker(media, tower)
    try:
        with refusing_faults():
            maker.prove()
    except HandrailError as error:  # the samples are sound, so the fault is never a request's
        raise HandrailError(error.message, ErrorCode.UNSUPPORTED) from error
    return maker


class TileMaker(PictureMaker):
    """The processor gets a video one frame at a time, so a large one is never in memory at its own size."""

    most_pixel_bytes = MAX_DECODED_BYTES
    tower: TileEncoder

    def __init__(self, media: MediaProcessor, tower: TileEncoder, context_tokens: int) -> None:
        super().__init__(media, tower)
        self._processor, self._context_tokens = media.processor, context_tokens
        self._is_llava = hasattr(media.processor, "patch_size")
        if self._is_llava:  # early checkpoints lack it
            media.processor.patch_size = tower.patch_pixels

    def _tile(
        self, group: list[Media], budget: PixelBudget, is_cancelled: IsCancelled
    ) -> tuple[TiledPicture, list[str]]:
        (media,) = group
        if media.modality is Modality.VIDEO:
            return self._tile_video(media, budget, is_cancelled)
        if not self._is_llava:
            return super()._tile(group, budget, is_cancelled)
        tiling, _ = super()._tile([replace(media, one_tile=False)], budget, is_cancelled)
        if media.one_tile:  # LLaVA-NeXT's processor has no switch, but its first tile is an overview
            tiling = self.tower.tile(tiling.tiles[:1])
        return tiling, [self.marker(media.modality) * len(tiling.layout)]

    def _tile_video(
        self, media: Media, budget: PixelBudget, is_cancelled: IsCancelled
    ) -> tuple[TiledPicture, list[str]]:
        choose, reader, tiles = partial(self._choose_frames, media), self.media.reader, []
        with reader.read_video(media, choose, budget, is_cancelled) as (frames, metadata):
            for frame in frames:
                with slot(reader.frame_slots, is_cancelled):
                    tiles.append(self._tile_frame(frame))
        text = self._processor.replace_video_token({"video_metadata": [metadata]}, 0)
        return self.tower.tile(tiles), [text]

    def _choose_frames(self, media: Media, metadata: Any) -> list[int]:
        sampler = self._processor.video_processor
        most = media.max_frames or min(sampler.num_frames, self.media.reader.decoders.limits.max_frames)
        chosen: list[int] = sampler.sample_frames(metadata, most, media.fps).tolist()
        if len(chosen) * self.tower.tile_tokens >= self._context_tokens:
            overflow = f"{len(chosen)} frames overflow the context of {self._context_tokens} tokens"
            raise TooLongError(f"The video needs a lower max_frames: its {overflow}.")
        return chosen

    def _tile_frame(self, picture: Picture) -> Tensor:
        pixels = torch.frombuffer(bytearray(picture.rgb), dtype=torch.uint8)
        video = pixels.view(1, picture.height, picture.width, 3).permute(0, 3, 1, 2)
        options = {"do_sample_frames": False, "input_data_format": "channels_first", "return_tensors": "pt"}
        tile: Tensor = self._processor.video_processor([video], **options)["pixel_values"][0, 0]
        return tile
