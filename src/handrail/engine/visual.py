"""One image or video on its way through the vision tower."""

from collections import deque
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from handrail.engine.models import TileEncoder
from handrail.engine.models.projection import Adapter, all_rows
from handrail.engine.ops.devices import upload


class Visual:
    """Pixels until it is encoded, then embeddings. Prompts may share it; only the engine changes it.

    `digest` stands for all that the embeddings depend on. `layout` gives, for each of its tokens, a row of
    the tiles' embeddings laid end to end, or -1 for the encoder's separator.
    """

    def __init__(self, digest: bytes, tiles: Iterable[Tensor], layout: Tensor) -> None:
        self.digest = digest
        self.tiles = deque(tiles)  # normalised pixels that have yet to be encoded
        self.layout = layout
        self.embeddings: Tensor | None = None  # [tokens, the decoder's width]
        self._encoded: list[Tensor] = []

    @property
    def tiles_left(self) -> int:
        return len(self.tiles)

    def accept(self, rows: Tensor, separator: Tensor | None) -> None:
        """The embeddings of its next tile. If this runs out of memory, nothing has changed."""
        encoded = [*self._encoded, rows]
        if len(self.tiles) == 1:
            separators = [] if separator is None else [separator[None]]
            self.embeddings = torch.cat(encoded + separators)[upload(self.layout, rows.device)]
            encoded = []
        self._encoded = encoded
        self.tiles.popleft()


def encode_tiles(
    visuals: Iterable[Visual], encoder: TileEncoder, adapter: Adapter | None, patches: int
) -> None:
    """The next tiles in one batch: as many as have so many patches, but at least one.

    A batch spans visuals, as under --accelerate every frame of a video is one.
    """
    waiting = ((visual, tile) for visual in dict.fromkeys(visuals) for tile in visual.tiles)
    owners, tiles = zip(*islice(waiting, max(1, patches // encoder.tile_patches)), strict=True)
    for visual, rows in zip(
        owners, encoder(tiles, all_rows(adapter)).split(encoder.tile_tokens), strict=True
    ):
        visual.accept(rows, encoder.separator)
