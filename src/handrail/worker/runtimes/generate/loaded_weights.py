"""For models that transformers loads: keeps their weights apart from the files that they came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import modeling_utils


@contextmanager
def reading_unmapped() -> Iterator[None]:
    """The system refuses to map a file larger than its memory, though its weights may fit once quantised.

    transformers has this way of reading, but chooses it by platform and offers no option.
    """
    names = vars(modeling_utils)
    names["safe_open"] = lambda *args, **options: safe_open(*args, **{**options, "backend": "pread"})
    try:
        yield
    finally:
        names["safe_open"] = safe_open


def unmap_weights(model: torch.nn.Module) -> None:
    """Copies each tensor that is still a view of a file, which could be overwritten or cut short.

    One at a time, as transformers' own `disable_mmap` holds every file in memory beside the model.
    """
    for tensor in (*model.parameters(), *model.buffers()):
        for part in (tensor, *_scales(getattr(tensor, "quant_state", None))):
            # Only memory that torch allocated itself can be resized.
            if part.is_cpu and type(part.data) is Tensor and not part.untyped_storage().resizable():
                part.data = part.data.clone()


def _scales(state: Any) -> Iterator[Tensor]:
    """bitsandbytes keeps these beside a parameter, and quantises them in turn."""
    if state is not None:
        yield from (value for value in vars(state).values() if isinstance(value, Tensor))
        yield from _scales(state.state2)
