"""Takes work that grows with a body off the event loop.

A thread helps only while it lets go of the GIL, so the work must go in slices: no one call into C may take
more than some tens of milliseconds. More threads would not finish sooner, and each delays the loop. There is
one for huge bodies and one for the others, which then do not wait for seconds behind them.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

MAX_INLINE_BYTES = 2**16  # converting this much takes a few milliseconds
_HUGE_BYTES = 2**22
_LARGE, _HUGE = ThreadPoolExecutor(1, "large bodies"), ThreadPoolExecutor(1, "huge bodies")


async def offload(size_bytes: int, work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Small work saves the trip. Work that is cancelled before its turn is never begun."""
    if size_bytes <= MAX_INLINE_BYTES:
        return work(*args, **kwargs)
    thread = _HUGE if size_bytes > _HUGE_BYTES else _LARGE
    return await asyncio.get_running_loop().run_in_executor(thread, partial(work, *args, **kwargs))
