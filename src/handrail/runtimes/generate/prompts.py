"""From a request's text, chat and media to the engine's prompt, token for token as transformers builds it."""

import re
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.core.requests import GenerationRequest, Media
from handrail.engine.engine import Engine, Prompt
from handrail.media.decoders import Decoders
from handrail.runtimes.generate.pictures.smolvlm import Tiler
from handrail.runtimes.generate.tokens import TextEncoder, media_of


class PromptBuilder:
    """Any thread may use it."""

    def __init__(self, folder: Path, engine: Engine, decoders: Decoders) -> None:
        self._context_tokens = engine.context_tokens
        encoder = engine.network.encoder
        self.text = TextEncoder(folder, engine.context_tokens, sees=encoder is not None)
        self._tiler = Tiler(self.text.processor, decoders) if encoder else None
        self._most_tiles = self._context_tokens // encoder.tile_tokens if encoder else 0

    def build(self, request: GenerationRequest, is_cancelled: Callable[[], bool]) -> Prompt:
        if not (media := media_of(request)):
            return Prompt(self.text.encode(request))
        text, tiles = self._expand(self.text.text_of(request), media, is_cancelled)
        return Prompt(self.text.encode(request, text), tuple(tiles))

    def _expand(
        self, text: str, media: list[Media], is_cancelled: Callable[[], bool]
    ) -> tuple[str, list[Tensor]]:
        """Replace each marker that the template wrote by the text of its image or video."""
        assert self._tiler is not None
        markers = [self._tiler.markers[item.modality] for item in media]
        pieces = re.split(f"({'|'.join(map(re.escape, set(markers)))})", text)
        if pieces[1::2] != markers:
            counts = f"{len(pieces) // 2} image and video placeholders for {len(media)} images and videos"
            raise HandrailError(f"The prompt has {counts}; its text must not contain {markers[0]}.")
        tiles: list[Tensor] = []
        for index, item in enumerate(media):
            tiled = self._tiler.tile(item, is_cancelled)
            pieces[2 * index + 1] = tiled.text
            tiles += tiled.tiles
            if len(tiles) > self._most_tiles:
                raise HandrailError(
                    f"The images and videos alone overflow the context of {self._context_tokens} tokens."
                )
        return "".join(pieces), tiles
