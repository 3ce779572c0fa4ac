"""From a processor's output to embeddings. The server and --accelerate hand every tower the same thing."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.engine.models.projection import Adapted

Processed = Mapping[str, Any]  # what a processor of transformers returns for one prompt
Tile = Any  # the least that a tower encodes at once; only that tower looks inside


class PictureError(HandrailError):
    """The tower cannot encode these pixels. Other prompts are not affected."""


@dataclass(frozen=True, slots=True)
class PictureFacts:
    """What a picture tells of the prompt around it. Small enough to keep with the embeddings."""

    token_types: dict[str, dict[int, int]] = field(default_factory=dict)  # by input, then by token; or 0
    grids: dict[str, Tensor] = field(default_factory=dict)  # the inputs from which the model finds positions


class TiledPicture(NamedTuple):
    tiles: Sequence[Tile]
    row_count: int  # of the tiles' embeddings, laid end to end
    layout: Tensor  # for each placeholder one of those rows, or -1 for the tower's separator
    facts: PictureFacts = PictureFacts()


@dataclass(frozen=True, slots=True)
class PromptLayout:
    """What a decoder is told of a prompt with pictures, besides their embeddings. All is on the CPU."""

    positions: Tensor  # [tokens] or [axes, tokens]; the reply counts on from the last
    token_types: dict[str, Tensor]  # by the model's name for the input
    both_ways: Sequence[range]  # stretches whose tokens also attend to later ones of the same stretch


class Tower(ABC):
    """Only the engine's thread may `encode`."""

    placeholders: frozenset[int]  # the tokens whose embeddings a picture replaces
    inputs: frozenset[str]  # those of a processor's outputs that it reads, besides the tokens
    separator: Tensor | None = None  # an embedding that belongs to no tile
    may_pause = False  # for its engine's owner to set, if one thread takes every step and computes it

    @abstractmethod
    def cut(self, processed: Processed) -> list[TiledPicture]:
        """In the order of their placeholders. They may share memory with `processed`."""

    def encoding(self, adapted: Adapted) -> AbstractContextManager[None]:
        """Entered around `encode`, and again after each pause: the steps between use the same model."""
        return nullcontext()

    @abstractmethod
    def encode(self, tiles: Iterable[Tile], adapted: Adapted, patches: int) -> Sequence[Tensor]:
        """The embeddings of the first few: as many as have about so many patches, but at least one."""

    @abstractmethod
    def check(self, tile: Tile) -> None:
        """Refuses one that would fail a step."""

    def arrange(
        self, tokens: list[int], pictures: Sequence[tuple[PictureFacts, int]], positions: Tensor | None = None
    ) -> PromptLayout | None:
        """Each picture comes with the position after its last placeholder. None: the decoder needs none."""
        return None


class TileEncoder(Tower):
    """A tower on fused layers. Its tiles are squares of pixels, [3, tile_pixels, tile_pixels]."""

    placeholder: int
    patch_pixels: int
    tile_pixels: int
    tile_patches: int  # the rows that a tile has in the tower
    tile_tokens: int

    @abstractmethod
    def __call__(self, tiles: Sequence[Tensor], adapted: Adapted = ()) -> Tensor:
        """On any device -> [tiles * tile_tokens, the decoder's width]"""

    @abstractmethod
    def _find_pictures(self, pixels: Tensor, processed: Processed) -> Iterator[TiledPicture]: ...

    def layout(self, tile_count: int, height: int, width: int) -> Tensor:
        """The `TiledPicture.layout` of a picture of this size."""
        return torch.arange(tile_count * self.tile_tokens)

    def tile(self, tiles: Sequence[Tensor], height: int = 0, width: int = 0) -> TiledPicture:
        return TiledPicture(tiles, len(tiles) * self.tile_tokens, self.layout(len(tiles), height, width))

    def cut(self, processed: Processed) -> list[TiledPicture]:
        pixels = processed.get("pixel_values")
        if not (isinstance(pixels, Tensor) and pixels.is_floating_point() and pixels.dim() in (4, 5)):
            raise PictureError("The model takes its pixel_values as a stack of tiles; these are not.")
        self.check(torch.empty(pixels.shape[-3:], device="meta"))
        return list(self._find_pictures(pixels, processed))

    def encode(self, tiles: Iterable[Tile], adapted: Adapted, patches: int) -> Sequence[Tensor]:
        batch = list(islice(tiles, max(1, patches // self.tile_patches)))
        return torch.split(self(batch, adapted), self.tile_tokens)

    def check(self, tile: Tile) -> None:
        if tile.shape != (3, self.tile_pixels, self.tile_pixels):
            raise PictureError(f"The model takes square tiles of {self.tile_pixels} pixels; these are not.")


def takes_features(model_class: Any) -> bool:
    """Whether transformers' model can be given its tower's output in place of pixels."""
    return "mm_encoder_outputs" in inspect.signature(model_class.forward).parameters


def join_tilings(tilings: Sequence[TiledPicture]) -> TiledPicture:
    """For the tiles of one image or video, which a tower may cut apart."""
    layouts, first = [], 0
    for tiling in tilings:
        layouts.append(torch.where(tiling.layout < 0, -1, tiling.layout + first))
        first += tiling.row_count
    tiles = [tile for tiling in tilings for tile in tiling.tiles]
    return TiledPicture(tiles, first, torch.cat(layouts), tilings[0].facts)
