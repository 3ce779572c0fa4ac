"""Decides what each step computes. Integers only.

A sequence has tokens and has computed some of them. A step spends one budget on closing those gaps, oldest
sequence first, so a long prompt is read in pieces between other sequences' new tokens.
"""

from collections import deque
from dataclasses import dataclass, field

from handrail.engine.blocks import BLOCK_TOKENS, BlockPool, Span

RUNNING_SEQUENCES = 64


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    tile_starts: tuple[int, ...] = ()  # for each picture tile, the position of the first token it fills
    computed: int = 0  # tokens whose keys and values are in the cache
    encoded: int = 0  # tiles that have been through the vision tower
    blocks: list[int] = field(default_factory=list)

    @property
    def awaits_tile(self) -> bool:
        return self.encoded < len(self.tile_starts)

    @property
    def computable(self) -> int:
        return self.tile_starts[self.encoded] if self.awaits_tile else len(self.tokens)


@dataclass(frozen=True, slots=True)
class Plan:
    """First encode the next tile of one sequence, then compute the spans."""

    tile_owner: Sequence | None
    spans: dict[Sequence, Span]


@dataclass(frozen=True, slots=True)
class Capacity:
    block_count: int
    step_tokens: int = 256
    running_sequences: int = RUNNING_SEQUENCES

    @property
    def sequence_tokens(self) -> int:
        return self.block_count * BLOCK_TOKENS


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.pool = BlockPool(capacity.block_count)
        self._capacity = capacity
        # Both are in order of arrival, and every running sequence came before every waiting one.
        self._running: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self._running if sequence in self._running else self._waiting).remove(sequence)
        self.pool.release(sequence.blocks)

    def plan(self) -> Plan:
        """The plan counts as done. Append a token to each sequence that it completes before the next."""
        self._make_room()
        self._admit()
        # A tile costs as much as hundreds of tokens, so running streams wait for only one at a time.
        tile_owner = next((sequence for sequence in self._running if sequence.awaits_tile), None)
        if tile_owner is not None:
            tile_owner.encoded += 1
        spans = {}
        # One token is set aside for each sequence, so that no prompt stalls another's stream.
        spare = self._capacity.step_tokens - len(self._running)
        for sequence in self._running:
            if length := min(sequence.computable - sequence.computed, spare + 1):
                spans[sequence] = Span(sequence.computed, length, tuple(sequence.blocks))
                sequence.computed += length
                spare -= length - 1
        return Plan(tile_owner, spans)

    def _make_room(self) -> None:
        """When blocks run out the youngest sequence gives up its own, and is computed again later."""
        index = 0
        while index < len(self._running):
            sequence = self._running[index]
            if self.pool.grow(sequence.blocks, len(sequence.tokens)):
                index += 1
                continue
            assert len(self._running) > 1, "a sequence is longer than the whole cache"
            youngest = self._running.pop()
            self.pool.release(youngest.blocks)
            youngest.computed = 0
            self._waiting.appendleft(youngest)

    def _admit(self) -> None:
        most = min(self._capacity.running_sequences, self._capacity.step_tokens)
        while self._waiting and len(self._running) < most:
            first = self._waiting[0]
            if not self.pool.grow(first.blocks, len(first.tokens)):
                break
            self._running.append(self._waiting.popleft())
