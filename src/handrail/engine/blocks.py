"""The KV cache as numbered blocks of tokens. Only the numbers are here; `ops` holds the memory."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

BLOCK_TOKENS = 32  # the kernels' PANEL: a block of keys is read as one panel of a matrix


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True, slots=True)
class Span:
    """The consecutive tokens of one sequence that a step computes."""

    start: int
    length: int
    blocks: Sequence[int]  # the sequence's, from its first token on
    # For recurrent layers: the slots of the state before it (none is read if it starts at 0) and after it.
    source: int = 0
    target: int = 0

    @property
    def end(self) -> int:
        return self.start + self.length


class BlockPool:
    """Lends blocks to sequences. A full block can be published under a key, and is then shared.

    A published block that nobody holds keeps its contents until there is no blank block left.
    """

    def __init__(self, block_count: int) -> None:
        self._blank = list(reversed(range(block_count)))  # the last to come back goes out first
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and not held, the stalest first
        self._holders: Counter[int] = Counter()
        self._blocks_by_key: dict[bytes, int] = {}
        self._keys_by_block: dict[int, bytes] = {}

    @property
    def free_count(self) -> int:
        return len(self._blank) + len(self._idle)

    def grow(self, blocks: list[int], tokens: int) -> bool:
        """Extend `blocks` to hold so many tokens; if there are too few, change nothing and return False."""
        missing = blocks_for(tokens) - len(blocks)
        if missing > self.free_count:
            return False
        blocks.extend(self._take() for _ in range(missing))
        return True

    def release(self, blocks: list[int]) -> None:
        # The last goes first, to be evicted first: a block is of no use without those before it.
        while blocks:
            self._drop(blocks.pop())

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._blocks_by_key:
            self._blocks_by_key[key], self._keys_by_block[block] = block, key

    def withdraw(self, key: bytes) -> None:
        if (block := self._blocks_by_key.pop(key, None)) is not None:
            del self._keys_by_block[block]
            if block in self._idle:
                del self._idle[block]
                self._blank.append(block)

    def has(self, key: bytes) -> bool:
        return key in self._blocks_by_key

    def count_holders(self, block: int) -> int:
        return self._holders[block]

    def is_shared(self, block: int) -> bool:
        """Others may read it, now or later."""
        return block in self._keys_by_block or self._holders[block] > 1

    def share(self, blocks: list[int], index: int, key: bytes) -> bool:
        """Put the block with this key, if there is one, at `index`, which may be just past the end."""
        if (block := self._blocks_by_key.get(key)) is None:
            return False
        self._holders[block] += 1
        self._idle.pop(block, None)
        self.release(blocks[index : index + 1])
        blocks[index : index + 1] = [block]
        return True

    def forget(self) -> None:
        """Withdraw all that was published."""
        for key in list(self._blocks_by_key):
            self.withdraw(key)

    def _take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._blocks_by_key[self._keys_by_block.pop(block)]
        self._holders[block] = 1
        return block

    def _drop(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self._keys_by_block:
            self._idle[block] = None
        else:
            self._blank.append(block)
