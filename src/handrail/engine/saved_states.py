"""The states of a recurrent model as numbered slots, which are lent, published and shared as blocks are.

A state stands for all the tokens so far, so it is of use only where it was left. It is saved by publishing
its slot under the key of the block that ends there. Nothing is copied: the next span writes to another slot.
"""

from collections.abc import Mapping

from handrail.engine.blocks import BLOCK_TOKENS, BlockPool, Span
from handrail.engine.sequence import Sequence

# A chat template may end a prompt with tokens that the next turn's lacks, such as one to open a thought.
_REWRITTEN_TOKENS = 8
SPARE_STATES = 3  # beyond two for each running sequence, so that even one alone keeps what it saves


class SavedStates:
    def __init__(self, slot_count: int, blocks: BlockPool) -> None:
        self.pool = BlockPool(slot_count)
        self._blocks = blocks
        self._sources: list[int] = []  # the step that is being planned reads them, so it may not write them

    def restore(self, sequence: Sequence) -> int:
        """Gives it the latest saved state whose blocks are cached too. Returns the number of those blocks."""
        end = first = sequence.computed // BLOCK_TOKENS
        while (end + 1) * BLOCK_TOKENS < len(sequence.tokens) and self._blocks.has(sequence.key(end)):
            end += 1
        if end > first:  # prompts part ways here, as after a system prompt, and the next one may too
            sequence.fork = end * BLOCK_TOKENS
        while end > first and not self.pool.share(sequence.state, 0, sequence.key(end - 1)):
            end -= 1
        return end

    def next_stop(self, sequence: Sequence, planned: Mapping[Sequence, Span]) -> int:
        """The latest end of its next span. It waits a step for a state that another is about to save."""
        if (fork := sequence.fork) > sequence.computed:
            last = fork // BLOCK_TOKENS - 1
            others = (one for one, span in planned.items() if span.end == fork < len(one.tokens))
            if any(one.key(last) == sequence.key(last) for one in others):
                return sequence.computed
        return min((one for one in _stops(sequence) if one > sequence.computed), default=len(sequence.tokens))

    def assign(self, sequence: Sequence) -> tuple[int, int]:
        """The source and the target of its next span."""
        if not sequence.state or self.pool.is_shared(source := sequence.state[0]):
            self._sources += sequence.state
            source = sequence.state.pop() if sequence.state else 0
            has_slot = self.pool.grow(sequence.state, BLOCK_TOKENS)
            assert has_slot, "there are two for each running sequence"
        return source, sequence.state[0]

    def close_step(self, spans: Mapping[Sequence, Span]) -> None:
        """Only now, since a span cannot read what another of the same step writes."""
        self.pool.release(self._sources)
        for sequence, span in spans.items():
            if sequence.pending is None or span.end < len(sequence.tokens):
                self.save(sequence)

    def save(self, sequence: Sequence) -> None:
        """Nobody knows where a reply will end, so each of its states takes the place of the one before."""
        if sequence.computed % BLOCK_TOKENS:
            return
        key = sequence.key(sequence.computed // BLOCK_TOKENS - 1)
        if sequence.passing_key is not None:
            self.pool.withdraw(sequence.passing_key)
        is_passing = sequence.computed not in _stops(sequence) and not self.pool.has(key)
        sequence.passing_key = key if is_passing else None
        self.pool.publish(sequence.state[0], key)


def _stops(sequence: Sequence) -> tuple[int, ...]:
    """Where a prompt's states are worth a step of their own. While it decodes, all lie behind it."""
    last = len(sequence.tokens) - 1
    return sequence.fork, *(end - end % BLOCK_TOKENS for end in (last - _REWRITTEN_TOKENS, last))
