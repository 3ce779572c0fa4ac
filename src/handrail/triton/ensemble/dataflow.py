"""The tensors of one request to an ensemble, on their way from those who produce them to their readers.

A tensor has one value, or, after a decoupled model, a stream of them. A reader gets one row for each
response: the next value of every streamed tensor, together with the only value of every other.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Collection, Iterable
from typing import NamedTuple

from handrail.core.backlog import OVERHEAD_BYTES, Backlog
from handrail.core.errors import HandrailError
from handrail.core.tensors import Tensor


class TensorValue(NamedTuple):
    tensor: Tensor
    is_batched: bool  # its producer has a batch dimension

    @property
    def held_bytes(self) -> int:
        return len(self.tensor.data) + OVERHEAD_BYTES


Row = dict[str, TensorValue]


class TensorReader:
    def __init__(self, names: Iterable[str], streamed: Collection[str], backlog: Backlog) -> None:
        self._pending: dict[str, deque[TensorValue]] = {name: deque() for name in names}
        self._open = set(self._pending)
        self._streamed = [name for name in self._pending if name in streamed]
        self._backlog = backlog
        self._error: HandrailError | None = None
        self._changed = asyncio.Event()

    @property
    def is_streamed(self) -> bool:
        return bool(self._streamed)

    @property
    def is_spent(self) -> bool:
        """No row will follow those that were read."""
        return not any(name in self._open or self._pending[name] for name in self._streamed)

    def put(self, name: str, value: TensorValue) -> None:
        if self._error:
            raise self._error
        # A stream is taken from its model at once, so the model's own limits never apply.
        if is_streamed := name in self._streamed:
            self._backlog.check_lead(self, "More than {} of its responses are waiting to be read.")
        self._pending[name].append(value)
        self._changed.set()
        if is_streamed:
            self._backlog.add(self, value.held_bytes)

    def drop(self, error: HandrailError) -> None:
        self._error = error
        for values in self._pending.values():
            values.clear()
        self._changed.set()

    def end(self, name: str) -> None:
        self._open.discard(name)
        self._changed.set()

    async def rows(self) -> AsyncIterator[Row]:
        """A row lacks the tensors that ended without a value for it."""
        while True:
            while not (self._error or all(self._pending[name] for name in self._open)):
                self._changed.clear()
                await self._changed.wait()
            if self._error:
                raise self._error
            if self.is_streamed and self.is_spent:
                return
            yield {name: self._take(name) for name, values in self._pending.items() if values}
            if self.is_spent and not self._error:
                return

    def _take(self, name: str) -> TensorValue:
        if name not in self._streamed:
            return self._pending[name][0]
        value = self._pending[name].popleft()
        self._backlog.remove(self, value.held_bytes)
        return value


class Dataflow:
    """Every reader is made before the first value is put."""

    def __init__(self, backlog: Backlog) -> None:
        self.streamed: set[str] = set()
        self._backlog = backlog
        self._readers: defaultdict[str, list[TensorReader]] = defaultdict(list)

    def reader(self, names: Iterable[str]) -> TensorReader:
        distinct = dict.fromkeys(names)
        reader = TensorReader(distinct, self.streamed, self._backlog)
        for name in distinct:
            self._readers[name].append(reader)
        return reader

    def put(self, name: str, value: TensorValue) -> None:
        for reader in self._readers[name]:
            reader.put(name, value)

    def end(self, names: Iterable[str]) -> None:
        for name in names:
            for reader in self._readers[name]:
                reader.end(name)

    def close(self) -> None:
        """Nothing more is put or read."""
        for name in self.streamed:
            for reader in self._readers[name]:
                self._backlog.forget(reader)
