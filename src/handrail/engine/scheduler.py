"""Decides what each step computes. Integers only.

A sequence has tokens and has computed some of them. A step spends one budget on closing those gaps, oldest
sequence first, so a long prompt is read in pieces between other sequences' new tokens.
"""

from collections import deque
from dataclasses import dataclass

from handrail.engine.blocks import BLOCK_TOKENS, BlockPool, Span
from handrail.engine.saved_states import SPARE_STATES, SavedStates
from handrail.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class SchedulerOutput:
    """Compute the spans, and encode the next tiles that one sequence awaits."""

    tile_owner: Sequence | None
    spans: dict[Sequence, Span]


@dataclass(frozen=True, slots=True)
class SchedulerCapacity:
    block_count: int
    step_tokens: int = 256
    running_sequences: int = 64

    @property
    def sequence_tokens(self) -> int:
        return self.block_count * BLOCK_TOKENS

    @property
    def state_count(self) -> int:
        """A span may read one slot and write another. Those that no sequence holds keep saved states."""
        return 2 * self.running_sequences + SPARE_STATES


class Scheduler:
    def __init__(self, capacity: SchedulerCapacity, *, is_recurrent: bool = False) -> None:
        self.pool = BlockPool(capacity.block_count)
        self.states = SavedStates(capacity.state_count, self.pool) if is_recurrent else None
        self.capacity = capacity
        # Both are in order of arrival, and every running sequence came before every waiting one.
        self._running: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()
        self._set_aside: dict[Sequence, int] = {}  # with the number of tokens at which each paused
        self._is_turn_of_oldest = False

    @property
    def waiting_count(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if self._set_aside.pop(sequence, None) is None:
            (self._running if sequence in self._running else self._waiting).remove(sequence)
        self._release(sequence)

    def clear_prefix_cache(self) -> None:
        self.pool.forget()
        if self.states:
            self.states.pool.forget()

    def expect_token(self, sequence: Sequence, index: int) -> None:
        """It can then be planned as if its next token were known, until `settle_token`."""
        sequence.tokens.append(0)
        sequence.pending = index

    def settle_token(self, sequence: Sequence, token: int) -> None:
        sequence.tokens[-1], sequence.pending = token, None
        if sequence.computed == len(sequence.tokens):
            self._publish(sequence, sequence.computed - 1)
            if self.states:
                self.states.save(sequence)

    def preempt_all(self) -> None:
        while self._running:
            self._preempt_youngest()

    def accept_drafts(self) -> list[Sequence]:
        """Those whose new token was guessed, and so is computed. Call it before `plan`."""
        accepted = []
        for sequence in self._running:
            if sequence.drafts and (new := sequence.tokens[sequence.computed :]):
                if new == [sequence.drafts.popleft()] and not sequence.is_outgrown:
                    self._advance(sequence, 1)
                    accepted.append(sequence)
                else:
                    sequence.drafts.clear()
        return accepted

    def reserve(self, sequence: Sequence, count: int) -> int:
        """For how many of these drafts there is room. They take no block that another sequence may need."""
        if not self._waiting and self.pool.free_count > len(self._running):
            self.pool.grow(sequence.blocks, len(sequence.tokens) + count)
        return min(count, len(sequence.blocks) * BLOCK_TOKENS - len(sequence.tokens))

    def plan(self) -> SchedulerOutput:
        """The plan counts as done. A sequence that it completes is paused until a token is appended to it."""
        self._recall()
        for sequence in [one for one in (*self._running, *self._waiting) if one.is_outgrown]:
            self._rewind(sequence)
            sequence.become_long()
        self._make_room()
        self._admit()
        spans: dict[Sequence, Span] = {}
        # One token is set aside for each sequence, so that no prompt stalls another's stream.
        spare = self.capacity.step_tokens - len(self._running)
        for sequence in self._running:
            self._skip_cached(sequence)
            stop = self.states.next_stop(sequence, spans) if self.states else len(sequence.tokens)
            most = min(stop - sequence.computed, max(spare, 0) + 1)
            if length := sequence.fit_span(most, may_exceed=spare >= 0):
                spans[sequence] = self._advance(sequence, length)
                spare -= length - 1
        if self.states:
            self.states.close_step(spans)
        plan = SchedulerOutput(self._choose_tile_owner(), spans)
        if self._waiting and not spans and plan.tile_owner is None:
            self._set_paused_aside()
        return plan

    def _set_paused_aside(self) -> None:
        """They hold the room that the waiting need, and may themselves be waiting for one of those."""
        while self._running:
            paused = self._running.pop()
            self._rewind(paused)
            self._set_aside[paused] = len(paused.tokens)

    def _recall(self) -> None:
        for sequence in [one for one, length in self._set_aside.items() if len(one.tokens) > length]:
            del self._set_aside[sequence]
            self._waiting.append(sequence)

    def _choose_tile_owner(self) -> Sequence | None:
        """A batch of tiles costs as much as a step's tokens, so running streams wait for one at a time.

        The oldest and the nearest to done take turns: a picture passes a long video, but none can starve it.
        """
        if not (waiting := [sequence for sequence in self._running if sequence.awaited]):
            return None
        self._is_turn_of_oldest = not self._is_turn_of_oldest
        return (
            waiting[0] if self._is_turn_of_oldest else min(waiting, key=lambda sequence: sequence.tiles_left)
        )

    def _skip_cached(self, sequence: Sequence) -> None:
        """Tried in every step, so that equal prompts that come together are computed once."""
        if not sequence.may_skip:
            return
        # The last token is always computed, for its logits.
        most = self.states.restore(sequence) if self.states else (len(sequence.tokens) - 1) // BLOCK_TOKENS
        for index in range(sequence.computed // BLOCK_TOKENS, most):
            if not self.pool.share(sequence.blocks, index, sequence.key(index)):
                break
            end = (index + 1) * BLOCK_TOKENS
            sequence.skipped += end - sequence.computed
            sequence.computed = end

    def _advance(self, sequence: Sequence, length: int) -> Span:
        slots = self.states.assign(sequence) if self.states else ()
        span = Span(sequence.computed, length, tuple(sequence.blocks), *slots)
        sequence.computed = span.end
        self._publish(sequence, span.start)
        return span

    def _publish(self, sequence: Sequence, start: int) -> None:
        """The blocks that were filled since `start`, but for one whose last token is not yet known."""
        end = min(sequence.computed, len(sequence.tokens) - (sequence.pending is not None))
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], sequence.key(index))

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        if self.states:
            self.states.pool.release(sequence.state)

    def _rewind(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.computed = sequence.skipped = 0
        sequence.drafts.clear()

    def _make_room(self) -> None:
        """When blocks run out the youngest sequence gives up its own, and is computed again later."""
        index = 0
        while index < len(self._running):
            sequence = self._running[index]
            if self.pool.grow(sequence.blocks, len(sequence.tokens)):
                index += 1
                continue
            assert len(self._running) > 1, "a sequence is longer than the whole cache"
            self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        youngest = self._running.pop()
        self._rewind(youngest)
        self._waiting.appendleft(youngest)

    def _admit(self) -> None:
        most = min(self.capacity.running_sequences, self.capacity.step_tokens)
        while self._waiting and len(self._running) < most:
            first = self._waiting[0]
            self._skip_cached(first)  # or growing might evict the very blocks that it can use
            if not self.pool.grow(first.blocks, len(first.tokens)):
                self._rewind(first)
                break
            self._running.append(self._waiting.popleft())
