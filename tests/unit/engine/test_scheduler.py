from collections import Counter
from dataclasses import dataclass
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.core.owner import Owner
from handrail.engine.blocks import BLOCK_TOKENS, Span
from handrail.engine.scheduler import Scheduler, SchedulerCapacity
from handrail.engine.sequence import PlaceholderRange, Sequence
from handrail.engine.step_costs import StepCosts

ANYONE, HEAVY = Owner(), Owner("heavy", 0)


@dataclass
class Clip:
    digest: bytes
    tiles_left: int


def true_seconds(spans, fixed_s=0.006):
    """An invented machine, whose costs are not in the proportions that `StepCosts` starts from."""
    per_row = (0.0003 * span.length * (1 + span.end / 3000) for span in spans)
    return fixed_s + sum(per_row) + sum(0.0008 + 3e-7 * span.end for span in spans)


def meaning(sequence, position):
    """A hash of all that a real key and value would depend on."""
    seen = tuple((one.start, one.visual.digest) for one in sequence.placeholders if one.start <= position)
    return hash((sequence.scope, tuple(sequence.tokens[: position + 1]), seen))


def test_a_paused_sequence_steps_aside_for_one_that_waits_and_returns_with_its_next_token():
    scheduler = Scheduler(SchedulerCapacity(block_count=1))
    paused, waiting = Sequence([1, 2]), Sequence([3])
    scheduler.add(paused)
    assert [list(scheduler.plan().spans) for _ in range(3)] == [[paused], [], []]
    assert paused.computed == 2
    scheduler.add(waiting)
    assert [list(scheduler.plan().spans) for _ in range(3)] == [[], [waiting], []]
    paused.tokens.append(4)
    assert [list(scheduler.plan().spans) for _ in range(2)] == [[], [paused]]
    scheduler.remove(waiting)
    scheduler.remove(paused)
    assert scheduler.pool.free_count == 1


class Simulation:
    """Stands in for the engine: it notes what each slot of the cache holds, and invents the outputs."""

    def __init__(self, capacity, *, is_recurrent=False, looks_ahead=False, is_timed=False, checks=True):
        self.capacity = capacity
        self.costs = StepCosts(576, cuts_alone=True) if is_timed else None
        self.scheduler = Scheduler(capacity, is_recurrent=is_recurrent, costs=self.costs)
        self.checks = checks  # of the cache's contents, which are slow
        self.looks_ahead = looks_ahead
        self.ready = []
        self.states = {}
        self.wanted = {}
        self.slots = {}
        self.endings = Counter()
        self.computed_tokens = 0

    def add(self, tokens, new_tokens, placeholders=(), scope=b"", owner=ANYONE):
        sequence = Sequence(list(tokens), tuple(placeholders), scope, owner=owner)
        self.wanted[sequence] = len(tokens) + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.endings[sequence] += 1
        del self.wanted[sequence]

    def run(self):
        for _ in range(20_000):
            if not self.wanted:
                return
            self.step()
        raise AssertionError("a sequence never ends")

    def step(self):
        pending, self.ready = [one for one in self.ready if one in self.wanted], []
        for sequence in pending:
            self.scheduler.expect_token(sequence, 0)
        plan = self.scheduler.plan()
        for sequence in pending:
            self.scheduler.settle_token(sequence, 1)
        assert plan.spans or plan.tile_owner or not self.wanted
        if self.costs and plan.spans:
            self.costs.observe(plan.spans.values(), true_seconds(plan.spans.values()))
        if self.scheduler.states and self.checks:
            self.advance_states(plan.spans)
        assert sum(span.length for span in plan.spans.values()) <= self.capacity.step_tokens
        assert all(
            count <= self.capacity.running_sequences
            for count in Counter(one.owner for one in plan.spans).values()
        )
        for sequence, span in plan.spans.items():
            self.write(sequence, span)
        for sequence, span in plan.spans.items():
            self.read(sequence, span)
        if plan.tile_owner:
            plan.tile_owner.awaited.visual.tiles_left -= 1
        held = {block for sequence in self.wanted for block in sequence.blocks}
        assert len(held) == self.capacity.block_count - self.scheduler.pool.free_count
        return plan

    def advance_states(self, spans):
        targets = Counter(span.target for span in spans.values())
        for sequence, span in spans.items():
            assert targets[span.target] == 1
            if span.start:
                assert span.source == span.target or span.source not in targets
                assert self.states[span.source] == meaning(sequence, span.start - 1)
            self.states[span.target] = meaning(sequence, span.end - 1)

    def write(self, sequence, span):
        assert span.length > 0
        assert all(
            not one.visual.tiles_left
            for one in sequence.placeholders
            if one.start < span.end and one.end > span.start
        )
        self.computed_tokens += span.length
        for position in range(span.start, span.end) if self.checks else ():
            block, slot = divmod(position, BLOCK_TOKENS)
            self.slots[span.blocks[block], slot] = meaning(sequence, position)

    def read(self, sequence, span):
        for position in range(span.end) if self.checks else ():
            block, slot = divmod(position, BLOCK_TOKENS)
            assert self.slots[span.blocks[block], slot] == meaning(sequence, position)
        if span.end == len(sequence.tokens):
            if len(sequence.tokens) + 1 == self.wanted[sequence]:
                sequence.tokens.append(0)
                self.remove(sequence)
            elif self.looks_ahead:
                self.ready.append(sequence)
            else:
                sequence.tokens.append(0)


def random_simulation(random, capacity, *, checks=True):
    is_recurrent, looks_ahead, is_timed = (random.random() < 0.5 for _ in range(3))
    return Simulation(
        capacity, is_recurrent=is_recurrent, looks_ahead=looks_ahead, is_timed=is_timed, checks=checks
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(st.randoms(use_true_random=True), st.integers(5, 14), st.integers(1, 70), st.integers(1, 6))
def test_every_sequence_ends_once_sees_its_own_past_and_leaks_no_block(random, blocks, step_tokens, running):
    capacity = SchedulerCapacity(blocks, step_tokens, running)
    simulation = random_simulation(random, capacity)
    owners = [Owner(key, request) for key in "abc" for request in range(3)][: random.choice([1, 3, 9])]
    clips = [Clip(bytes([number]), random.randint(1, 3)) for number in range(2)]
    added = []
    for _ in range(10):
        # Prompts differ in at most one token, one clip and the scope, so most have blocks in common.
        tokens = [0] * random.randint(1, 110)
        tokens[random.randrange(len(tokens))] = random.randint(0, 1)
        start = random.choice([5, 40, 200])
        placeholders = [PlaceholderRange(random.choice(clips), start, start + 30)] * (
            start + 30 <= len(tokens)
        )
        scope = random.choice([b"", b"", b"a"])
        added.append(
            simulation.add(tokens, random.randint(1, 40), placeholders, scope, random.choice(owners))
        )
        if random.random() < 0.2:
            simulation.remove(random.choice(list(simulation.wanted)))
        if random.random() < 0.1:
            simulation.scheduler.preempt_all()
        if random.random() < 0.1:
            simulation.scheduler.clear_prefix_cache()
        for _ in range(random.randint(0, 5)):
            simulation.step()
    simulation.run()
    assert simulation.endings == Counter(added)
    lent = []
    assert simulation.scheduler.pool.grow(lent, blocks * BLOCK_TOKENS)
    assert sorted(lent) == list(range(blocks))
    if states := simulation.scheduler.states:
        assert states.pool.free_count == capacity.state_count


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_chat_goes_on_from_the_latest_state_that_its_next_turn_shares(looks_ahead):
    def skipped(*next_prompts):
        simulation = Simulation(SchedulerCapacity(99, 256, 1), is_recurrent=True, looks_ahead=looks_ahead)
        first = simulation.add(range(130), 200)
        simulation.run()
        turns = [simulation.add([*first.tokens[:kept], *[-kept] * 9], 1) for kept in next_prompts]
        simulation.run()
        return [turn.skipped for turn in turns]

    assert skipped(330) == [320]
    assert skipped(130) == [128], "the template rewrites the reply"
    assert skipped(126) == [96], "it rewrites the prompt's last tokens too"
    assert skipped(70, 71) == [0, 64], "the second chat with a system prompt saves its state for the third"


def test_a_stream_gains_a_token_in_every_step_of_a_long_prompt_and_of_a_video():
    simulation = Simulation(SchedulerCapacity(100, step_tokens=16))
    video = simulation.add([1] * 200, 1, [PlaceholderRange(Clip(b"", 4), 0, 190)])
    long_prompt = simulation.add([2] * 500, 1)
    stream = simulation.add([3], 100)
    steps = 0
    while {video, long_prompt} & simulation.wanted.keys():
        simulation.step()
        steps += 1
        assert len(stream.tokens) == 1 + steps
    assert steps <= 700 // 14


def test_the_youngest_sequence_is_preempted_and_starts_again():
    simulation = Simulation(SchedulerCapacity(2))
    old, young = simulation.add([1] * BLOCK_TOKENS, 3), simulation.add([2] * 5, 3)
    assert set(simulation.step().spans) == {old, young}
    assert set(simulation.step().spans) == {old}
    simulation.step()
    span = simulation.step().spans[young]
    assert (span.start, span.length) == (0, 6)


@pytest.mark.parametrize("is_recurrent", [False, True])
@pytest.mark.parametrize("keys", ["aaaa", "abcd"])
def test_equal_prompts_that_come_together_are_computed_once(is_recurrent, keys):
    simulation = Simulation(SchedulerCapacity(200), is_recurrent=is_recurrent, checks=keys == "aaaa")
    for request, key in enumerate(keys):
        simulation.add(range(1000), 1, owner=Owner(key, request))
    simulation.run()
    assert simulation.computed_tokens < 1000 + 3 * BLOCK_TOKENS


def test_a_picture_passes_a_long_video_which_still_gets_half_of_the_tower():
    simulation, clip = Simulation(SchedulerCapacity(100)), Clip(b"", 64)
    simulation.add([1] * 70, 1, [PlaceholderRange(clip, 2, 60)])
    pictures = [
        simulation.add([2] * 9, 1, [PlaceholderRange(Clip(bytes([one]), 1), 2, 6)], owner=Owner(request=one))
        for one in range(20)
    ]
    for _ in range(10):
        simulation.step()
    assert (clip.tiles_left, sum(one.tiles_left for one in pictures)) == (59, 15)


def add_random(simulation, random, owner, tokens, new_tokens, tiles=0):
    clips = [PlaceholderRange(Clip(random.randbytes(8), tiles), 0, 1)] if tiles else []
    return simulation.add(random.choices(range(99), k=tokens), new_tokens, clips, owner=owner)


@pytest.mark.parametrize("seed", range(24))
def test_no_request_waits_for_ever(seed):
    """Neither a short one for work that hardly ends, nor any for the short ones that never stop coming."""
    random = Random(seed)
    capacity = SchedulerCapacity(random.randint(40, 200), random.randint(32, 256), random.randint(3, 12))
    simulation, room = random_simulation(random, capacity, checks=False), capacity.sequence_tokens
    tokens, tiles = random.choice([(20, 0), (room // 3, 0), (20, 500)])
    heavy = [add_random(simulation, random, HEAVY, tokens, room // 3, tiles) for _ in range(30)]
    for key in ("light", HEAVY.key):
        for _ in range(random.randint(1, 20)):
            simulation.step()
        short = add_random(simulation, random, Owner(key, 1), 10, 5, random.randint(0, 1))
        for _ in range(12):
            simulation.step()
        assert simulation.endings[short], f"beside {tokens} tokens and {tiles} tiles, with the key '{key}'"
    for sequence in heavy:
        simulation.remove(sequence)

    sizes = [(room - 9, 0), (room // 2, 0), (40, 9), *[(20, 0)] * 6]
    owners = [Owner(random.choice("ab"), random.randrange(4)) for _ in sizes]
    watched = []
    for step in range(2000):
        while len(simulation.wanted) < 30:
            owner = Owner(random.choice("abc"), object())
            add_random(simulation, random, owner, random.randint(1, 30), 6, random.random() < 0.1)
        if step == 10:
            watched = [
                add_random(simulation, random, o, n, 9, t) for o, (n, t) in zip(owners, sizes, strict=True)
            ]
        simulation.step()
        if watched and not simulation.wanted.keys() & watched:
            return
    raise AssertionError("a request starves")


def test_streams_share_the_slots_by_key_and_then_by_request_and_none_is_computed_again():
    simulation = Simulation(SchedulerCapacity(400, running_sequences=12), checks=False)
    owners = [HEAVY, Owner("heavy", 1), Owner("light", 0)]
    for number, owner in enumerate(owners):
        for index in range(12):
            simulation.add([number, index], 100, owner=owner)
        simulation.step()
    for _ in range(20):
        assert Counter(one.owner for one in simulation.step().spans) == dict(
            zip(owners, (3, 3, 6), strict=True)
        )
    simulation.run()
    assert simulation.computed_tokens == 36 * 101


def test_a_request_within_its_share_takes_blocks_from_the_heaviest_key_only():
    simulation = Simulation(SchedulerCapacity(12))
    heavy = [simulation.add([index] * 70, 20, owner=Owner("heavy", index)) for index in range(3)]
    modest = simulation.add([7] * 70, 20, owner=Owner("modest"))
    simulation.step()
    greedy, short = simulation.add([8] * 150, 1, owner=Owner("x")), simulation.add([9], 9, owner=Owner("y"))
    simulation.step()
    assert [len(one.blocks) for one in (*heavy, modest, greedy, short)] == [3, 3, 0, 3, 0, 1]


def test_steps_take_as_long_as_they_may_once_their_costs_are_known():
    simulation = Simulation(SchedulerCapacity(900), is_timed=True, checks=False)

    def durations(count):
        return [true_seconds(simulation.step().spans.values()) for _ in range(count)]

    simulation.add([1] * 20, 30)
    simulation.run()
    simulation.add(range(6000), 1, owner=HEAVY)
    assert all(0.06 < one < 0.11 for one in durations(20)[5:])
    short = simulation.add([2] * 9, 12, owner=Owner("light"))
    assert list(simulation.step().spans) == [short]
    assert all(0.03 < one < 0.055 for one in durations(11))
    simulation.run()
    for index in range(64):
        simulation.add([3, index], 100, owner=HEAVY)
    assert all(one > 0.07 for one in durations(20)[5:]), "alone, all 64 share a step"
    short = simulation.add([4] * 9, 12, owner=Owner("light"))
    assert durations(1)[0] < 0.04, "the streams leave half of the step to a prompt"
    assert all(0.04 < one < 0.055 for one in durations(11))
    assert simulation.endings[short]


@pytest.mark.parametrize("slowness", [1, 3, 30])
@pytest.mark.parametrize("requests", [1, 3])
def test_long_prompts_alone_lose_little_on_any_machine(slowness, requests):
    def total_s(costs):
        scheduler, seconds = Scheduler(SchedulerCapacity(999), costs=costs), 0.0
        for request in range(requests):
            scheduler.add(Sequence([request] * 4000, owner=Owner(request=request)))
        while spans := scheduler.plan().spans.values():
            seconds += (step_s := slowness * true_seconds(spans))
            if costs:
                costs.observe(spans, step_s)
        return seconds

    assert 1 < total_s(StepCosts(576, cuts_alone=True)) / total_s(None) < 1.05


@pytest.mark.parametrize("cuts_alone", [False, True])
def test_a_lone_prompt_follows_the_clock_only_where_pieces_change_no_rounding(cuts_alone):
    costs = StepCosts(576, cuts_alone=cuts_alone)
    costs.observe([Span(0, 100, ())], 1.0)
    scheduler = Scheduler(SchedulerCapacity(99), costs=costs)
    scheduler.add(sequence := Sequence([0] * 999))
    assert (scheduler.plan().spans[sequence].length < 256) == cuts_alone


def test_the_stalest_prompt_is_evicted_from_its_end():
    simulation = Simulation(SchedulerCapacity(6))

    def skipped(token, blocks):
        sequence = simulation.add([token] * (blocks * BLOCK_TOKENS + 1), 1)
        simulation.run()
        return sequence.skipped // BLOCK_TOKENS

    assert [skipped(1, 2), skipped(2, 2), skipped(1, 2), skipped(3, 2)] == [0, 0, 2, 0]
    assert [skipped(1, 2), skipped(2, 2)] == [2, 1]
