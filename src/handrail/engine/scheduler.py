"""Decides what each step computes. It holds no tensors and reads no clock.

A sequence has tokens and has computed some of them. A step spends one budget on closing those gaps: first a
token for each stream, and then pieces of prompts and tiles, for which their owners take turns.
"""

from dataclasses import dataclass
from math import inf

from handrail.engine.admission import EngineAdmission
from handrail.engine.blocks import BLOCK_TOKENS, BlockPool, Span
from handrail.engine.saved_states import SPARE_STATES, SavedStates
from handrail.engine.sequence import Sequence
from handrail.engine.shares import ReadingTurns, choose_streams
from handrail.engine.step_costs import StepCosts

_LEAST_PIECE_TOKENS = 8  # of the prompt whose turn it is, however slow the steps


@dataclass(slots=True)
class SchedulerOutput:
    """Compute the spans, and encode the next tiles that one sequence awaits."""

    spans: dict[Sequence, Span]
    tile_owner: Sequence | None = None
    tile_s: float | None = None  # for how long; None: one whole batch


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
    def __init__(
        self, capacity: SchedulerCapacity, *, is_recurrent: bool = False, costs: StepCosts | None = None
    ) -> None:
        """Without `costs`, only its tokens bound a step."""
        self.pool = BlockPool(capacity.block_count)
        self.states = SavedStates(capacity.state_count, self.pool) if is_recurrent else None
        self.capacity = capacity
        self._costs = costs
        slots = min(capacity.running_sequences, capacity.step_tokens)
        most_running = slots if is_recurrent else capacity.step_tokens  # there are states for no more
        self._admission = EngineAdmission(self.pool, slots, most_running, self._prepare, self._rewind)
        self._running = self._admission.running
        self._set_aside: dict[Sequence, int] = {}  # with the number of tokens at which each paused
        self._turns = ReadingTurns[Sequence](
            lambda one: len(one.tokens) - one.computed + one.tiles_left * capacity.step_tokens
        )
        self._step = 0

    @property
    def waiting_count(self) -> int:
        return len(self._admission.waiting)

    def add(self, sequence: Sequence) -> None:
        sequence.last_step = self._step
        self._admission.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if self._set_aside.pop(sequence, None) is None:
            self._admission.remove(sequence)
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
        for sequence in list(self._running):
            self._admission.preempt(sequence)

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
        if not self._admission.waiting and self.pool.free_count > len(self._running):
            self.pool.grow(sequence.blocks, len(sequence.tokens) + count)
        return min(count, len(sequence.blocks) * BLOCK_TOKENS - len(sequence.tokens))

    def plan(self) -> SchedulerOutput:
        """The plan counts as done. A sequence that it completes is paused until a token is appended to it."""
        self._step += 1
        if self._set_aside:
            self._recall()
        for sequence in [one for one in self._running if one.is_outgrown]:
            self._rewind(sequence)
            sequence.become_long()
        self._admission.make_room()
        self._admission.admit()
        streams, prompts = [], []
        for sequence in self._running:
            gap = len(sequence.tokens) - sequence.computed
            if gap == 1 and not (sequence.placeholders and sequence.awaited):
                streams.append(sequence)
            elif gap:
                prompts.append(sequence)
        if len(streams) > 2:
            streams = self._limit_streams(streams, prompts)
        plan = SchedulerOutput({sequence: self._advance(sequence, 1) for sequence in streams})
        if prompts:
            self._plan_prompts(prompts, plan)
        if self.states:
            self.states.close_step(plan.spans)
        if self._admission.waiting and not plan.spans and plan.tile_owner is None:
            self._set_paused_aside()
        return plan

    def _limit_streams(self, streams: list[Sequence], prompts: list[Sequence]) -> list[Sequence]:
        """Those that sit the step out keep their blocks."""
        most = self.capacity.running_sequences
        if self._costs:
            position = sum([sequence.computed for sequence in streams]) // len(streams)
            most = min(most, self._costs.streams_within(position, beside_prompts=bool(prompts)))
        if len(streams) <= most or not self._admission.is_shared:
            return streams
        chosen = choose_streams(streams, prompts, most)
        for sequence in chosen:
            sequence.last_step = self._step
        return chosen

    def _plan_prompts(self, prompts: list[Sequence], plan: SchedulerOutput) -> None:
        spans, costs, full = plan.spans, self._costs, self.capacity.step_tokens
        tokens, seconds, least, ends_a_prompt = full - len(spans), inf, _LEAST_PIECE_TOKENS, False
        if costs:
            # Long prompts gain nothing from each other's short steps.
            is_shared = self._admission.is_shared and (
                bool(spans) or any(one.awaited or len(one.tokens) - one.skipped <= full for one in prompts)
            )
            seconds = costs.spare_s(spans.values(), is_shared=is_shared)
            if not is_shared:
                least = max(least, costs.least_rows(prompts[0].computed, full) - len(spans))
        for request in self._turns.take(prompts):
            if costs and ends_a_prompt and self._turns.count_left(request) > full:
                return  # a first token is not held up for a piece of a long prompt
            for sequence in request:
                self._skip_cached(sequence)
                stop = self.states.next_stop(sequence, spans) if self.states else len(sequence.tokens)
                most = wanted = min(stop - sequence.computed, tokens)
                if costs and wanted > 0:
                    most = max(costs.tokens_within(seconds, sequence.computed, wanted), min(least, wanted))
                if most > 0 and (length := sequence.fit_span(most)):
                    span = spans[sequence] = self._advance(sequence, length)
                    tokens, least = tokens - length, least - length
                    seconds -= costs.span_s(span) if costs else 0
                    ends_a_prompt |= span.end == len(sequence.tokens)
                if costs is None:
                    if plan.tile_owner is None and sequence.awaited:
                        plan.tile_owner = sequence
                elif sequence.awaited and not sequence.fit_span(1):
                    # Stopping a tower costs nothing, so it never gets a lone request's longer step.
                    plan.tile_owner, plan.tile_s = sequence, costs.spare_s(spans.values(), is_shared=True)
                    return
                elif most < wanted or tokens <= 0:
                    return

    def _set_paused_aside(self) -> None:
        """They hold the room that the waiting need, and may themselves be waiting for one of those."""
        for paused in reversed(list(self._running)):
            self._admission.remove(paused)
            self._rewind(paused)
            self._set_aside[paused] = len(paused.tokens)

    def _recall(self) -> None:
        for sequence in [one for one, length in self._set_aside.items() if len(one.tokens) > length]:
            del self._set_aside[sequence]
            self.add(sequence)

    def _prepare(self, sequence: Sequence) -> None:
        if sequence.is_outgrown:
            sequence.become_long()
        self._skip_cached(sequence)

    def _skip_cached(self, sequence: Sequence) -> None:
        """Tried before every piece, so that equal prompts that come together are computed once."""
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
        if sequence.computed % BLOCK_TOKENS < length:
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
