"""Which sequences hold blocks, and which wait for them.

The line's first sequence takes what it needs from any other, and gives way to none. When it ends, the next
key's turn comes, and within its own key the next request's. So every sequence ends, whatever else arrives.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from handrail.core.owner import Owner, OwnerQueue
from handrail.engine.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from handrail.engine.sequence import Sequence
from handrail.engine.shares import Holdings

_REQUESTS_PER_SLOT = 1.25  # so that a key whose every slot is another request's still lets a few more in
_MOST_CONSIDERED = 32  # of a key's waiting requests in one step


class EngineAdmission:
    def __init__(
        self,
        pool: BlockPool,
        slots: int,
        most_running: int,
        prepare: Callable[[Sequence], None],
        rewind: Callable[[Sequence], None],
    ) -> None:
        """Beyond `slots`, only an owner below its share gets in, and the heaviest then sit steps out.

        Beyond `most_running`, they must leave. `prepare` gives a sequence its cached blocks, and `rewind`
        takes all that it holds.
        """
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.waiting: set[Sequence] = set()
        self._line = OwnerQueue[Sequence]()  # of both
        self._pool, self._block_count = pool, pool.free_count
        self._slots, self._most_running = slots, most_running
        self._prepare, self._rewind = prepare, rewind

    @property
    def is_shared(self) -> bool:
        line = self._line
        return line.key_count > 1 or line.count_requests(line.first()[0].owner.key) > 1

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        self._line.add(sequence.owner, sequence)

    def remove(self, sequence: Sequence) -> None:
        self.running.pop(sequence, None)
        self.waiting.discard(sequence)
        was_first = sequence is self._line.first()[0]
        self._line.remove(sequence.owner, sequence)
        if was_first:
            self._line.rotate(sequence.owner)

    def preempt(self, sequence: Sequence) -> None:
        """It keeps its place in the line, and is computed again from what the prefix cache then has of it."""
        del self.running[sequence]
        self.waiting.add(sequence)
        self._rewind(sequence)

    def make_room(self) -> None:
        """For the new tokens of those that run."""
        for sequence in [one for one in self.running if len(one.tokens) > len(one.blocks) * BLOCK_TOKENS]:
            while sequence in self.running and not self._pool.grow(sequence.blocks, len(sequence.tokens)):
                heaviest = next(self._count_blocks().heaviest(), None)
                assert heaviest, "a sequence is longer than the whole cache"
                self.preempt(heaviest)

    def admit(self) -> None:
        """It stops after a preemption, or two owners might go on taking the same blocks from each other."""
        while self.waiting:
            count = len(self.running)
            self._admit_one()
            if len(self.running) <= count:
                return

    def _admit_one(self) -> None:
        if (first := self._line.first()[0]) in self.waiting:
            if len(self.running) >= self._most_running:
                self.preempt(next(self._count_slots().heaviest()))
            has_entered = self._enter(first, self._count_blocks().heaviest())
            assert has_entered, "a sequence is longer than the whole cache"
            return
        slots, blocks = self._count_slots(), self._count_blocks()
        requests = Counter(owner.key for owner in slots.by_request)
        is_passing = False  # one that lacks blocks, which only those within their share may do
        for sequence in self._neediest():
            owner, need = sequence.owner, blocks_for(len(sequence.tokens))
            if len(self.running) >= self._slots and not _is_due_a_slot(owner, slots, requests[owner.key]):
                continue
            if is_passing and not (
                blocks.is_due_to_key(owner, need) or blocks.is_due_to_request(owner, need)
            ):
                continue
            displaced = None
            if len(self.running) >= self._most_running and not (
                displaced := next(slots.owing(owner, 1), None)
            ):
                continue
            if self._enter(sequence, blocks.owing(owner, need)):
                if displaced and len(self.running) > self._most_running:
                    self.preempt(displaced)
                return
            is_passing = True

    def _neediest(self) -> Iterator[Sequence]:
        for request in self._line.by_need([one.owner for one in self.running], _MOST_CONSIDERED):
            if sequence := next((one for one in request if one in self.waiting), None):
                yield sequence

    def _enter(self, sequence: Sequence, lenders: Iterable[Sequence]) -> bool:
        """Preempts as many of the lenders as it takes, or none if all would not be enough."""
        self._prepare(sequence)  # or growing might evict the very blocks that it can use
        missing = blocks_for(len(sequence.tokens)) - len(sequence.blocks) - self._pool.free_count
        chosen, returned, others = [], Counter[int](), iter(lenders)
        while missing > 0:
            if (lender := next(others, None)) is None:
                self._rewind(sequence)
                return False
            chosen.append(lender)
            returned.update(lender.blocks)
            missing -= sum(returned[block] == self._pool.count_holders(block) for block in lender.blocks)
        for lender in chosen:
            self.preempt(lender)
        self._pool.grow(sequence.blocks, len(sequence.tokens))
        self.waiting.remove(sequence)
        self.running[sequence] = None
        return True

    def _count_slots(self) -> Holdings:
        return Holdings(self._slots, dict.fromkeys(self.running, 1), self._line)

    def _count_blocks(self) -> Holdings:
        return Holdings(self._block_count, {one: len(one.blocks) for one in self.running}, self._line)


def _is_due_a_slot(owner: Owner, slots: Holdings, running_requests: int) -> bool:
    has_room = owner in slots.by_request or running_requests < _REQUESTS_PER_SLOT * slots.key_share
    return slots.is_due_to_key(owner, 1) or (has_room and slots.is_due_to_request(owner, 1))
