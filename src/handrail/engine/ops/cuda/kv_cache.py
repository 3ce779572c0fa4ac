"""The KV cache, and one step's attention over it. No key or value is ever copied out of its block."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import triton
from torch import Tensor

from handrail.engine.blocks import BLOCK_TOKENS, Span
from handrail.engine.ops.cuda import attention
from handrail.engine.ops.cuda.launch import card_of
from handrail.engine.ops.cuda.tiles import DeviceTiles, StepTiles, TileShape, choose_shapes, padded_size
from handrail.engine.ops.devices import upload
from handrail.engine.ops.interface import AdaptedLayers, AttentionLayer, Heads, RmsNorm

_MAX_SPLITS = 32
_PROGRAMS_A_PROCESSOR = 4


class TritonKvCache:
    def __init__(
        self,
        heads: Heads,
        layers: Sequence[AttentionLayer],
        block_count: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.heads = heads
        self.device = device
        self.layers = [_place(layer, device) for layer in layers]
        shape = (len(layers), block_count, heads.kv_count, BLOCK_TOKENS, heads.size)
        self._keys, self._values = (torch.empty(shape, device=device, dtype=dtype).unbind() for _ in range(2))
        self._group = heads.query_count // heads.kv_count
        self._narrow, self._wide = choose_shapes(card_of(device), heads, dtype)
        self._sizes = (heads.kv_count, self._group, heads.size, padded_size(heads))

    def attention(
        self,
        spans: Sequence[Span],
        rotary: Tensor | None,
        adapted: AdaptedLayers = None,
        *,
        causal: bool = True,
    ) -> "StepAttention":
        tiles = StepTiles.cut(
            spans, self._narrow.lines // self._group, self._wide.lines // self._group, causal
        )
        own = {index: _place(layer, self.device) for index, layer in (adapted or {}).items()}
        return StepAttention(
            self, tiles, None if rotary is None else upload(rotary.float(), self.device), own, causal
        )

    def attend(
        self,
        tiles: DeviceTiles,
        rotary: Tensor | None,
        index: int,
        qkv: Tensor,
        own: AttentionLayer | None = None,
        causal: bool = True,
    ) -> Tensor:
        layer, heads = own or self.layers[index], self.heads
        queries, mixed = (qkv.new_empty(len(qkv), heads.query_count * heads.size) for _ in range(2))
        cached = (self._keys[index], self._values[index])
        kv_count, group, size, padded = self._sizes
        attention.rotate_and_store[len(qkv), kv_count](
            *(qkv, queries, *cached, tiles.slots, rotary),
            *(*_describe(layer.query_norm), *_describe(layer.key_norm), size if own else 0),
            *(kv_count, group, size, triton.next_power_of_2(group), padded),
            num_warps=1,
        )

        def launch(own: Tensor, shape: TileShape, splits: int, out: Tensor, totals: Tensor | None) -> None:
            attention.attend[kv_count, len(own), splits](
                *(
                    queries,
                    *cached,
                    own,
                    tiles.tables,
                    out,
                    totals,
                    layer.window,
                    layer.soft_cap,
                    layer.sinks,
                ),
                *(layer.scale or size**-0.5, *self._sizes, shape.lines, shape.keys, causal),
                num_warps=shape.warps,
                num_stages=shape.stages,
            )

        if count := len(tiles.narrow):
            wanted = _PROGRAMS_A_PROCESSOR * card_of(self.device).processors
            splits = min(max(wanted // (count * kv_count), 2), _MAX_SPLITS)
            parts = count * kv_count * self._narrow.lines * splits
            partial, totals = (qkv.new_empty(parts * width, dtype=torch.float32) for width in (size, 2))
            launch(tiles.narrow, self._narrow, splits, partial, totals)
            attention.merge_splits[heads.query_count, count](
                partial, totals, tiles.narrow, mixed, splits, *self._sizes, self._narrow.lines, _MAX_SPLITS
            )
        if len(tiles.wide):
            launch(tiles.wide, self._wide, 1, mixed, None)
        return mixed


@dataclass(frozen=True)
class StepAttention:
    cache: TritonKvCache
    tiles: StepTiles
    rotary: Tensor | None
    adapted: dict[int, AttentionLayer]
    causal: bool

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        with torch.cuda.device_of(qkv):
            return self.cache.attend(
                self._uploaded, self.rotary, layer, qkv, self.adapted.get(layer), self.causal
            )

    @cached_property
    def _uploaded(self) -> DeviceTiles:
        """A graph has its own place for them."""
        counts = len(self.tiles.slots), len(self.tiles.narrow)
        numbers = upload(self.tiles.pack(*counts), self.cache.device)
        return DeviceTiles.within(numbers, *counts, len(self.tiles.wide))


def _place(layer: AttentionLayer, device: torch.device) -> AttentionLayer:
    def place(vector: Tensor) -> Tensor:
        return upload(vector.detach().float().contiguous(), device)

    query, key = (
        norm and replace(norm, weight=place(norm.weight)) for norm in (layer.query_norm, layer.key_norm)
    )
    sinks = None if layer.sinks is None else place(layer.sinks)
    return replace(layer, query_norm=query, key_norm=key, sinks=sinks)


def _describe(norm: RmsNorm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.epsilon)
