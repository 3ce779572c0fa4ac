"""One image or video on its way through the vision tower."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.engine.models.pictures import PictureFacts, Tile, Tower
from handrail.engine.models.projection import Adapted, Adapter, all_rows
from handrail.engine.ops.devices import upload
from handrail.engine.pausing import Pausable

_Encoded = list[tuple[Tile, Tensor]]


class Visual:
    """Pixels until it is encoded, then embeddings. Prompts may share it; only the engine changes it.

    `digest` stands for all that the embeddings depend on. The other arguments are those of a `TiledPicture`.
    """

    def __init__(
        self, digest: bytes, tiles: Iterable[Tile], layout: Tensor, facts: PictureFacts | None = None
    ) -> None:
        self.digest = digest
        self.tiles = deque(tiles)  # those that have yet to be encoded
        self.layout = layout
        self.facts = facts or PictureFacts()
        self.texts: Sequence[str] = ()  # what its markers become, where the prompt is made from a text
        self.embeddings: Tensor | None = None  # a row for each token
        self.paused: Pausable[_Encoded] | None = None  # the batch that begins with its next tile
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
        self._encoded, self.paused = encoded, None
        self.tiles.popleft()


def locate_visuals(tokens: list[int], visuals: Sequence[Visual], tower: Tower) -> list[list[int]]:
    """For each, the positions that it fills."""
    places = [position for position, token in enumerate(tokens) if token in tower.placeholders]
    counts = [len(visual.layout) for visual in visuals]
    if sum(counts) != len(places):
        raise HandrailError("The prompt's text holds image placeholders that no image fills; remove them.")
    return [places[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)]


def encode_tiles(
    visuals: Iterable[Visual],
    tower: Tower,
    adapter: Adapter | None,
    patches: int,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """The next tiles, in one batch. That spans visuals, as under --accelerate a frame may be one.

    A tower that may pause asks `should_stop` between operations, and the next call goes on from there.
    """
    waiting = [(visual, tile) for visual in dict.fromkeys(visuals) for tile in visual.tiles]
    if not waiting:
        return
    first, adapted = waiting[0][0], all_rows(adapter)
    encode = partial(_encode, tower, [tile for _, tile in waiting], adapted, patches)
    with tower.encoding(adapted):
        if tower.may_pause:
            work, first.paused = first.paused or Pausable(encode), None
            if (encoded := work.advance(should_stop)) is None:
                first.paused = work
                return
        else:
            encoded = encode()
    for (visual, tile), (source, rows) in zip(waiting, encoded, strict=False):
        if tile is not source:  # the batch was begun for another prompt, or that has overtaken it
            break
        visual.accept(rows, tower.separator)


def _encode(tower: Tower, tiles: list[Tile], adapted: Adapted, patches: int) -> _Encoded:
    """It knows no visual, so that a paused batch is freed with the last prompt that wants it."""
    return list(zip(tiles, tower.encode(tiles, adapted, patches), strict=False))
