"""An image-text model's own tower: what transformers' `get_image_features` and `get_video_features` do."""

import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.engine.models.modules.features import join_features
from handrail.engine.models.modules.seeing import SeeingDecoder, find_positions
from handrail.engine.models.modules.tiles import Cutter, Inputs
from handrail.engine.models.pictures import (
    PictureError,
    PictureFacts,
    Processed,
    PromptLayout,
    Tile,
    TiledPicture,
    Tower,
)
from handrail.engine.models.projection import Adapted
from handrail.engine.ops.devices import size_steps, upload

_MODALITIES = ("image", "video")
# generate() knows by these that a call has a picture.
_PIXELS = {"pixel_values", "pixel_values_images", "pixel_values_videos", "image_patches"}


class _ModuleTile(NamedTuple):
    modality: str
    inputs: Inputs
    # Of all the tiles of its tiling, by their numbers. Under --accelerate several visuals share them.
    results: list[Tensor | None]
    number: int
    row_count: int  # that they must have together


class ModuleTower(Tower):
    def __init__(self, decoder: SeeingDecoder, prove: Callable[["ModuleTower", Processed], None]) -> None:
        """`prove` is called with the first image and the first video. It fills in `cutters`."""
        self.decoder, base = decoder, decoder.model.base_model
        tokens = (decoder.image_token, getattr(decoder.model.config, "video_token_id", None))
        self.placeholders = frozenset(token for token in tokens if token is not None)
        self.cutters: dict[str, Cutter | None] = {}  # for each modality that has passed the proof
        self._prove, self._refusals, self._lock = prove, dict[str, HandrailError](), threading.Lock()
        self._encoders = {name: getattr(base, f"get_{name}_features", None) for name in _MODALITIES}
        self._types = {name for name in _parameters(decoder.model.forward) if name.endswith("token_type_ids")}
        self._grids = _parameters(getattr(base, "get_rope_index", None)) - {"input_ids", "attention_mask"}
        self._grids -= self._types
        self.inputs = frozenset().union(self._types, self._grids, *map(_parameters, self._encoders.values()))

    def find_inputs(self, processed: Processed) -> dict[str, Inputs]:
        """By modality, as generate() divides them."""
        names = {modality: _parameters(one) & processed.keys() for modality, one in self._encoders.items()}
        return {
            modality: {name: processed[name] for name in sorted(own)}
            for modality, own in names.items()
            if own & _PIXELS
        }

    def cut(self, processed: Processed) -> list[TiledPicture]:
        """Only the tower could tell which picture a row belongs to, so all are one tiling."""
        ids, found = processed["input_ids"][0], self.find_inputs(processed)
        filled = ids[torch.isin(ids, torch.tensor([*self.placeholders], dtype=ids.dtype))]
        self._require_proof(processed, found)
        if not (found and len(filled)):
            raise PictureError("The model's processor makes no token of this picture; send a larger one.")
        is_video = (filled != self.decoder.image_token) & (len(found) > 1)  # the images' rows come first
        if len(found) > 1 and not is_video.any():
            raise PictureError("This model's images and videos cannot be told apart in one call.")
        most, tiles = -(-len(filled) // size_steps(self.decoder.ops.device)[0]), list[tuple[str, Inputs]]()
        for modality, inputs in found.items():
            cutter = self.cutters[modality]
            tiles += [(modality, one) for one in (cutter and cutter(inputs, most)) or [inputs]]
        results: list[Tensor | None] = [None] * len(tiles)
        own = [_ModuleTile(*tile, results, number, len(filled)) for number, tile in enumerate(tiles)]
        return [
            TiledPicture(own, len(filled), is_video.argsort(stable=True).argsort(), self.describe(processed))
        ]

    def describe(self, processed: Processed) -> PictureFacts:
        ids = processed["input_ids"][0].tolist()
        types = {
            name: {token: kind for token, kind in zip(ids, processed[name][0].tolist(), strict=True) if kind}
            for name in self._types & processed.keys()
        }
        grids = {name: torch.as_tensor(processed[name]).cpu() for name in self._grids & processed.keys()}
        return PictureFacts(types, grids)

    def encoding(self, adapted: Adapted) -> AbstractContextManager[None]:
        return self.decoder.running_tower(adapted)

    def encode(self, tiles: Iterable[Tile], adapted: Adapted, patches: int) -> Sequence[Tensor]:
        modality, inputs, results, number, row_count = next(iter(tiles))
        try:
            if results[number] is None:
                results[number] = self.decoder.ops.place(join_features(self._call(modality, inputs)))
        except (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:  # a model's code has its own ways to refuse pixels
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise PictureError(f"The model's vision tower cannot read this picture: {cause}.") from error
        if number == len(results) - 1 and (count := sum(map(len, results))) != row_count:
            raise PictureError(f"The vision tower gives {count} embeddings for {row_count} placeholders.")
        return [results[number]]

    def run(self, modality: str, inputs: Inputs) -> Any:
        with self.encoding(()):
            return self._call(modality, inputs)

    def _call(self, modality: str, inputs: Inputs) -> Any:
        encode: Any = self._encoders[modality]
        return encode(**{name: self.place(value) for name, value in inputs.items()}, return_dict=True)

    def place(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        ops = self.decoder.ops
        return ops.place(value) if value.is_floating_point() else upload(value, ops.device)

    def check(self, tile: Tile) -> None:
        """A fault shows as it is encoded, and fails only its own prompt."""

    def arrange(
        self, tokens: list[int], pictures: Sequence[tuple[PictureFacts, int]], positions: Tensor | None = None
    ) -> PromptLayout:
        ids, types, start = torch.tensor(tokens), dict[str, Tensor](), 0
        for facts, end in pictures:  # a placeholder's type may differ from one picture to the next
            for name, kinds in facts.token_types.items():
                later = types.setdefault(name, torch.zeros_like(ids))[start:]
                for token, kind in kinds.items():
                    later[ids[start:] == token] = kind
            start = end
        if positions is None:
            positions = self._find_positions(ids, types, [facts for facts, _ in pictures])
        # A model that is given no types masks its pictures as text.
        attends = self.decoder.both_ways and any(one.any() for one in types.values())
        return PromptLayout(positions, types, find_runs(tokens, self.placeholders) if attends else ())

    def _find_positions(self, ids: Tensor, types: dict[str, Tensor], facts: list[PictureFacts]) -> Tensor:
        names = {name for one in facts for name in one.grids}
        inputs = {name: torch.cat([one.grids[name] for one in facts if name in one.grids]) for name in names}
        inputs |= {name: one[None] for name, one in types.items()}
        try:
            return find_positions(self.decoder.model, ids[None], inputs)[..., 0, :]
        except (RuntimeError, IndexError, StopIteration, TypeError, ValueError) as error:
            raise PictureError("The prompt's text holds marks of images or videos; remove them.") from error

    def _require_proof(self, processed: Processed, modalities: Iterable[str]) -> None:
        with self._lock:
            new = [one for one in modalities if one not in self.cutters]
            if refusal := next(filter(None, map(self._refusals.get, new)), None):
                raise HandrailError(refusal.message, refusal.code)
            try:
                if new:
                    self._prove(self, processed)
            except HandrailError as error:
                if not isinstance(error, PictureError):  # that is the fault of this one input
                    self._refusals |= dict.fromkeys(new, HandrailError(error.message, error.code))
                raise


def find_runs(tokens: Sequence[int], placeholders: frozenset[int]) -> list[range]:
    is_filled = [False, *(token in placeholders for token in tokens), False]
    edges = [at for at in range(len(tokens) + 1) if is_filled[at] != is_filled[at + 1]]
    return list(map(range, edges[::2], edges[1::2]))


def _parameters(function: Callable[..., Any] | None) -> set[str]:
    return set(inspect.signature(function).parameters) - {"kwargs"} if function else set()
