"""The KV cache as numbered blocks of tokens. Only the numbers are here; `ops` holds the memory."""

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

    @property
    def end(self) -> int:
        return self.start + self.length


class BlockPool:
    """Gives out the block that came back last, so that a light load touches little memory."""

    def __init__(self, block_count: int) -> None:
        self._free = list(reversed(range(block_count)))

    @property
    def free_count(self) -> int:
        return len(self._free)

    def grow(self, blocks: list[int], tokens: int) -> bool:
        """Extend `blocks` to hold so many tokens; if there are too few, change nothing and return False."""
        missing = blocks_for(tokens) - len(blocks)
        if missing > len(self._free):
            return False
        blocks.extend(self._free.pop() for _ in range(missing))
        return True

    def release(self, blocks: list[int]) -> None:
        self._free.extend(reversed(blocks))
        blocks.clear()
