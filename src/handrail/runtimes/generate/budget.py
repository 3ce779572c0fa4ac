"""How much memory a model's caches get when the operator does not say."""

import torch

from handrail.core.memory import memory_limit_bytes
from handrail.engine.blocks import blocks_for
from handrail.engine.engine import CACHE_BYTES, block_bytes
from handrail.engine.models import Network
from handrail.engine.ops.interface import Ops

_VISION_EIGHTHS = 1  # for a model that sees


def divide_cache(given_bytes: int | None, network: Network, ops: Ops) -> tuple[int, int]:
    """The bytes of the KV cache and of the vision cache."""
    kv_eighths = 8 - _VISION_EIGHTHS if network.encoder else 8
    one_context = blocks_for(network.decoder.context_tokens) * block_bytes(network, ops)
    total = given_bytes or max(CACHE_BYTES, min(-(-one_context * 8 // kv_eighths), _spare_bytes(ops)))
    kv_bytes = total * kv_eighths // 8
    return kv_bytes, total - kv_bytes


def _spare_bytes(ops: Ops) -> int:
    device = ops.place(torch.empty(0)).device
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else memory_limit_bytes() // 4
