"""The GPU memory that this process holds, which the front cannot see from outside."""

import sys
from typing import Any


def gpu_bytes() -> int | None:
    """What torch has reserved on all cards. None without a torch that was built for one.

    It neither imports torch nor starts CUDA, so a model that uses neither pays nothing.
    """
    torch: Any = sys.modules.get("torch")
    try:
        if not (torch.version.cuda or torch.version.hip):
            return None
        cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        return sum(map(torch.cuda.memory_reserved, cards))
    except (AttributeError, RuntimeError):  # there is no torch, or a card has failed
        return None
