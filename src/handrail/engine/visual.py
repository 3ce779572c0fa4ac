"""One image or video on its way through the vision tower."""

from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor

from handrail.engine.models import TileEncoder
from handrail.engine.models.projection import Adapter, all_rows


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

    def encode_tile(self, encoder: TileEncoder, adapter: Adapter | None) -> None:
        self._encoded.append(encoder(self.tiles[0], all_rows(adapter)))
        self.tiles.popleft()
        if not self.tiles:
            separators = [] if encoder.separator is None else [encoder.separator[None]]
            self.embeddings = torch.cat(self._encoded + separators)[self.layout]
            self._encoded = []
