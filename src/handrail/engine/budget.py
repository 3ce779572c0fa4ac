"""Whether a model's weights fit in memory, and how much its caches get when the operator does not say."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from handrail.core.errors import HandrailError
from handrail.core.specs import Weights
from handrail.engine.blocks import blocks_for
from handrail.engine.engine import CACHE_BYTES, block_bytes, state_bytes
from handrail.engine.loader import DRAFT_WEIGHTS
from handrail.engine.models import Network
from handrail.engine.speculation import Drafting
from handrail.system.memory import SHARE_FOR_WEIGHTS, memory_limit_bytes
from handrail.targets.weight_sizes import Runner, gibibytes, held_bytes, measure_folder, suggest_format

_VISION_EIGHTHS = 1  # for a model that sees


def check_memory(
    folder: Path, runner: Runner, weights: Weights, device: torch.device, draft: str | None = None
) -> None:
    """Refuses weights that would not fit, before any is read. A damaged file is left for the load."""
    if (size := measure_folder(folder)) is None:
        return
    on_gpu = device.type != "cpu"
    needed, form = held_bytes(size, runner, weights, on_gpu=on_gpu)
    draft_size = measure_folder(Path(draft)) if draft else None
    draft_bytes = held_bytes(draft_size, runner, DRAFT_WEIGHTS, on_gpu=on_gpu)[0] if draft_size else 0
    if device.type == "cuda":
        memory, place = torch.cuda.mem_get_info(device)[0], f"free on {device}"
    else:
        memory, place = memory_limit_bytes(), "of memory here"
    if needed > (room := memory * SHARE_FOR_WEIGHTS - draft_bytes):
        beside = f", less {gibibytes(draft_bytes)} for the draft model" if draft_bytes else ""
        raise HandrailError(
            f"Its weights need about {gibibytes(needed)} {form}, and may take {SHARE_FOR_WEIGHTS:.0%} of the "
            f"{gibibytes(memory)} {place}{beside}. {suggest_format(size, runner, room, on_gpu=on_gpu)}"
        )


def divide_cache(
    given_bytes: int | None, network: Network, drafting: Drafting, *, is_guest: bool = False
) -> tuple[int, int]:
    """The bytes of the KV cache, which a draft model shares, and of the vision cache.

    A guest runs in the user's process, whose own code may want more of the GPU later.
    """
    kv_eighths = 8 - _VISION_EIGHTHS if network.encoder else 8
    needed = blocks_for(network.decoder.context_tokens) * block_bytes(network, drafting)
    if network.decoder.state_bytes:  # states take up to half
        needed = 2 * max(needed, state_bytes(network))
    one_context = -(-needed * 8 // kv_eighths)
    if given_bytes:
        total = given_bytes
    elif network.ops.device.type == "cuda":
        free = _free_bytes(network.ops.device)
        total = max(free // (4 if is_guest else 2), min(one_context, free // 2))
    else:
        total = max(CACHE_BYTES, min(one_context, memory_limit_bytes() // 4))
    kv_bytes = total * kv_eighths // 8
    return kv_bytes, total - kv_bytes


@contextmanager
def refusing_overflow(device: torch.device) -> Iterator[None]:
    """Turns a GPU's lack of memory during a load into a refusal."""
    try:
        yield
    except torch.OutOfMemoryError:
        whole = gibibytes(torch.cuda.mem_get_info(device)[1])
        raise HandrailError(
            f"The model and its caches do not fit in what is free of the {whole} on {device}. "
            "Use a smaller --cache-memory, or --weights with fewer bits."
        ) from None


def _free_bytes(gpu: torch.device) -> int:
    torch.cuda.empty_cache()  # what loading has left with torch's allocator
    return torch.cuda.mem_get_info(gpu)[0]
