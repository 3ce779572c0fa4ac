"""The LoRA updates that PEFT's layers would apply right now, as the engine's adapters."""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from handrail.engine.adapters import assemble_adapter
from handrail.engine.models import Network
from handrail.engine.models.projection import Adapter
from handrail.patches.accelerate.fallback import FallbackError
from handrail.patches.accelerate.fingerprints import TensorFingerprint
from handrail.patches.accelerate.modifications import check_module
from handrail.patches.accelerate.snapshot import LoraLayer

_KEPT_ADAPTERS = 8


class _LoraUpdate(NamedTuple):
    layer: str
    scale: float
    down: Tensor
    up: Tensor


@dataclass(frozen=True, slots=True, eq=False)
class _CachedAdapter:
    scales: list[tuple[str, float]]
    fingerprint: TensorFingerprint
    adapter: Adapter


class LiveAdapters:
    """Remembers those used last, so that a switch costs nothing and equal requests share one."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._kept: deque[_CachedAdapter] = deque(maxlen=_KEPT_ADAPTERS)

    def for_rows(self, layers: dict[str, LoraLayer], row_count: int) -> list[Adapter | None]:
        names = next((one.names_by_row for one in layers.values()), None)
        if any(one.names_by_row != names for one in layers.values()):
            raise FallbackError("its layers have different adapter_names")
        if names is None:
            return [self._find(layers, None)] * row_count
        if len(names) != row_count:
            raise FallbackError("adapter_names does not name one adapter for each row")
        by_name = {name: self._find(layers, name) for name in set(names)}
        return [by_name[name] for name in names]

    def _find(self, layers: dict[str, LoraLayer], chosen: str | None) -> Adapter | None:
        updates = [
            _read_update(name, layer.module, adapter)
            for name, layer in layers.items()
            for adapter in _applied_adapters(layer.module, chosen)
            if not self._network.inventory.is_unused(name)
        ]
        if not updates:
            return None
        if strays := [one.layer for one in updates if not self._network.inventory.takes_updates(one.layer)]:
            raise FallbackError(f"the engine cannot adapt '{min(strays)}'")
        scales = [(update.layer, update.scale) for update in updates]
        tensors = [tensor for update in updates for tensor in (update.down, update.up)]
        kept = next(
            (one for one in self._kept if one.scales == scales and one.fingerprint.matches(tensors)), None
        )
        if kept is None:
            kept = _CachedAdapter(
                scales, TensorFingerprint(tensors), assemble_adapter(_join(updates), self._network)
            )
        else:
            self._kept.remove(kept)
        self._kept.appendleft(kept)
        return kept.adapter


def _applied_adapters(layer: Any, chosen: str | None) -> list[str]:
    if layer.merged:
        # PEFT unmerges in the first case, and raises in the second.
        if layer.disable_adapters or chosen is not None:
            raise FallbackError("an adapter is merged, and the call is to run without it")
        return []
    if layer.disable_adapters:
        return []
    return [name for name in (layer.active_adapters if chosen is None else [chosen]) if name in layer.lora_A]


def _read_update(name: str, layer: Any, adapter: str) -> _LoraUpdate:
    down, up, dropout = layer.lora_A[adapter], layer.lora_B[adapter], layer.lora_dropout[adapter]
    if adapter in layer.lora_variant:
        raise FallbackError(f"the engine does not implement {type(layer.lora_variant[adapter]).__name__}")
    if any(type(one) is not nn.Linear or one.bias is not None for one in (down, up)):
        raise FallbackError("the adapter has a bias, or layers that are not linear")
    if type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.training):
        raise FallbackError("the adapter's dropout is on; call the model's eval()")
    for module in (down, up, dropout):
        check_module(f"{name}.lora", module)
    return _LoraUpdate(name, float(layer.scaling[adapter]), down.weight, up.weight)


def _join(updates: list[_LoraUpdate]) -> dict[str, tuple[Tensor, Tensor]]:
    """Copies. A sum of updates to one layer is one update with the sum of their ranks."""
    matrices: dict[str, tuple[Tensor, Tensor]] = {}
    for layer, scale, *pair in updates:
        down, up = (one.detach().to("cpu", torch.float32) for one in pair)
        downs, ups = matrices.get(layer, (down[:0], up[:, :0]))
        matrices[layer] = torch.cat([downs, down]).contiguous(), torch.cat([ups, up * scale], 1).contiguous()
    return matrices
