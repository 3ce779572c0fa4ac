"""From the pixels of a call to each row's visuals. They share no memory with the caller's."""

from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from handrail.engine.engine import Prompt
from handrail.engine.models.pictures import TiledPicture
from handrail.engine.models.projection import Adapter
from handrail.engine.visual import Visual, locate_visuals
from handrail.patches.accelerate.dry_run import PreparedCall
from handrail.patches.accelerate.fallback import FallbackError
from handrail.patches.accelerate.packed_model import PackedModel

_MISMATCH = "the pixels do not fit the prompt's image tokens"


class CallPictures:
    """transformers fills a batch's placeholders in order, so the tower is shown the rows as one prompt."""

    def __init__(self, prepared: PreparedCall, packed: PackedModel, rows: list[list[int]]) -> None:
        assert packed.engine.network.encoder is not None
        self._tower, self._cache = packed.engine.network.encoder, packed.vision_cache
        self._rows, self._positions = rows, prepared.positions
        given = {name: _copy(value, packed.dtype) for name, value in prepared.pictures.items()}
        self._types = {name: given.pop(name) for name in [*given] if name.endswith("token_type_ids")}
        for name, types in self._types.items():
            if getattr(types, "shape", None) != (len(rows), prepared.tokens.shape[1]):
                raise FallbackError(f"{name} does not have the shape of input_ids")
        joined = {name: torch.cat([*self._unpad(types)])[None].cpu() for name, types in self._types.items()}
        tokens = [token for row in rows for token in row]
        count = sum(token in self._tower.placeholders for token in tokens)
        if bool(count) != bool(given):
            raise FallbackError(_MISMATCH)
        tilings = self._tower.cut(given | joined | {"input_ids": torch.tensor([tokens])}) if given else []
        if sum(len(one.layout) for one in tilings) != count:
            raise FallbackError(_MISMATCH)
        self._tilings = deque((one, _digest([*one.tiles, one.facts.grids])) for one in tilings)

    def take(self, row: int, adapter: Adapter | None, salt: bytes) -> Prompt:
        """For each row in turn."""
        tokens, tower = self._rows[row], self._tower
        scope = (adapter.digest if adapter and adapter.changes_vision else bytes(32)) + sha256(salt).digest()
        taken, visuals = list(self._take_tilings(sum(token in tower.placeholders for token in tokens))), []
        for tiling, pixels in taken:
            digest = sha256(scope + pixels + _digest([tiling.layout, tiling.facts.token_types])).digest()
            make = partial(Visual, digest, tiling.tiles, tiling.layout, tiling.facts)
            visuals.append(self._cache.find_or_make(digest, make))
        ends = (places[-1] + 1 for places in locate_visuals(tokens, visuals, tower))
        pictures, layout = [*zip((one.facts for one in visuals), ends, strict=True)], None
        if visuals and self._positions is not None:
            layout = tower.arrange(tokens, pictures, self._positions[..., row, -len(tokens) :].cpu())
        for name, types in self._types.items():  # the prefix cache knows only the tokens and the pictures
            own = types[row, -len(tokens) :].cpu()
            if (own != (layout.token_types[name] if layout else 0)).any():
                raise FallbackError(f"{name} does not follow from the tokens")
        return Prompt(tokens, tuple(visuals), adapter, salt, layout)

    def _unpad(self, table: Tensor) -> Iterator[Tensor]:
        return (line[-len(tokens) :] for line, tokens in zip(table, self._rows, strict=True))

    def _take_tilings(self, placeholders: int) -> Iterator[tuple[TiledPicture, bytes]]:
        """A tower that cannot tell pictures apart gives one tiling for all the rows."""
        while placeholders:
            tiling, digest = self._tilings.popleft()
            own, rest = tiling.layout[:placeholders], tiling.layout[placeholders:]
            if len(rest):
                self._tilings.appendleft((tiling._replace(layout=rest), digest))
            placeholders -= len(own)
            yield tiling._replace(layout=own), digest


def _copy(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        is_pixels = value.is_floating_point() and value.dim() > 1
        return value.detach().to(dtype if is_pixels else value.dtype, copy=True)
    return [_copy(one, dtype) for one in value] if isinstance(value, list | tuple) else value


def _digest(value: Any) -> bytes:
    if isinstance(value, Tensor):
        digest = sha256(f"{value.dtype} {value.shape}".encode())
        digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.digest()
    if isinstance(value, Mapping):
        return _digest(sorted(value.items()))
    if isinstance(value, list | tuple):
        return sha256(b"".join(map(_digest, value))).digest()
    return sha256(repr(value.tolist() if hasattr(value, "tolist") else value).encode()).digest()
