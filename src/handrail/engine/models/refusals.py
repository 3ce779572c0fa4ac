"""Code that we have never seen may fail in any way on the engine's parts, and still be sound."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from handrail.core.errors import ErrorCode, HandrailError


@contextmanager
def refusing_faults() -> Iterator[None]:
    try:
        yield
    except (HandrailError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        message = f"This model's code fails on the engine's layers ({type(error).__name__}: {cause})."
        raise HandrailError(message, ErrorCode.UNSUPPORTED) from error
