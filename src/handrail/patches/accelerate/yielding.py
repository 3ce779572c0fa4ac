"""Releases the lock on user code for a wait, and takes torch's random state and `adapter_names=` along."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import nn

from handrail.patches.user_code_lock import UserCodeLock


def may_yield(code_lock: UserCodeLock) -> bool:
    """A running event loop belongs to the user's code, and the next request would find it busy."""
    asyncio = sys.modules.get("asyncio")
    return code_lock.can_yield and not (asyncio and asyncio._get_running_loop()) and not _holds_pythons_lock()


def _holds_pythons_lock() -> bool:
    """Code that loads on first use often warms up there. The next request would wait for it holding ours."""
    return any(
        frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        or frame.f_code is cached_property.__get__.__code__  # it has a lock before Python 3.12
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


class Yielder:
    """A request finds the random state as it would if it were alone, and the others get a fresh one."""

    def __init__(self, code_lock: UserCodeLock, device: torch.device, hooked: list[nn.Module]) -> None:
        """`hooked`: the layers on which PEFT keeps `adapter_names=` until the call returns."""
        self._code_lock = code_lock
        self._hooks = [layer._forward_pre_hooks for layer in hooked]
        self._pairs = [(torch.default_generator, torch.Generator())]
        if device.type == "cuda":
            self._pairs.append((torch.cuda.default_generators[device.index], torch.Generator(device)))
        self.generator = self._pairs[-1][1]  # draw from it only while away

    @contextmanager
    def away(self) -> Iterator[None]:
        for shared, own in self._pairs:
            own.set_state(shared.get_state())
            shared.seed()
        hidden = [dict(hooks) for hooks in self._hooks]
        for hooks in self._hooks:
            hooks.clear()
        try:
            with self._code_lock.yielded():
                yield
        finally:
            for hooks, own_hooks in zip(self._hooks, hidden, strict=True):
                hooks.update(own_hooks)
            for shared, own in self._pairs:
                shared.set_state(own.get_state())
