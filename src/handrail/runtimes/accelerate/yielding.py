"""Gives up the turn for a wait, and takes torch's random state along."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from handrail.runtimes.turns import Turns


def may_yield(turns: Turns) -> bool:
    """A running event loop belongs to the user's code, and the next request would find it busy."""
    asyncio = sys.modules.get("asyncio")
    return turns.can_yield and (asyncio is None or asyncio._get_running_loop() is None)


class Yielder:
    """A request finds the random state as it would if it were alone, and the others get a fresh one."""

    def __init__(self, turns: Turns, device: torch.device) -> None:
        self._turns = turns
        self._pairs = [(torch.default_generator, torch.Generator())]
        if device.type == "cuda":
            self._pairs.append((torch.cuda.default_generators[device.index], torch.Generator(device)))
        self.generator = self._pairs[-1][1]  # draw from it only while away

    @contextmanager
    def away(self) -> Iterator[None]:
        for shared, own in self._pairs:
            own.set_state(shared.get_state())
            shared.seed()
        try:
            with self._turns.yielded():
                yield
        finally:
            for shared, own in self._pairs:
                shared.set_state(own.get_state())
