from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.engine.blocks import BLOCK_TOKENS
from handrail.engine.scheduler import Capacity, Scheduler, Sequence


class Simulation:
    """Stands in for the engine: it notes which token is in which slot, and invents the outputs."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.scheduler = Scheduler(capacity)
        self.wanted = {}
        self.slots = {}
        self.tiles_encoded = []

    def add(self, prompt_tokens, new_tokens, tile_starts=()):
        sequence = Sequence([0] * prompt_tokens, tile_starts)
        self.wanted[sequence] = prompt_tokens + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.wanted[sequence]

    def step(self):
        plan = self.scheduler.plan()
        assert plan.spans or plan.tile_owner or not self.wanted
        assert sum(span.length for span in plan.spans.values()) <= self.capacity.step_tokens
        assert len(plan.spans) <= self.capacity.running_sequences
        if plan.tile_owner:
            self.tiles_encoded.append(plan.tile_owner)
        for sequence, span in plan.spans.items():
            self.compute(sequence, span)
        held = [block for sequence in self.wanted for block in sequence.blocks]
        assert len(held) == len(set(held)) == self.capacity.block_count - self.scheduler.pool.free_count
        return plan

    def compute(self, sequence, span):
        assert span.length > 0
        assert sum(start < span.end for start in sequence.tile_starts) <= self.tiles_encoded.count(sequence)
        for position in range(span.end):
            slot = (span.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS)
            if position >= span.start:
                self.slots[slot] = (sequence, position)
            assert self.slots[slot] == (sequence, position)
        if span.end == len(sequence.tokens):
            sequence.tokens.append(0)
            if len(sequence.tokens) == self.wanted[sequence]:
                self.remove(sequence)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.randoms(use_true_random=True), st.integers(4, 12), st.integers(1, 70), st.integers(1, 6))
def test_every_sequence_ends_and_no_block_is_lost_or_shared(random, blocks, step_tokens, running):
    simulation = Simulation(Capacity(blocks, step_tokens, running))
    finishing = []
    for _ in range(8):
        prompt_tokens = random.randint(1, 80)
        tiles = sorted(random.sample(range(prompt_tokens), min(prompt_tokens, random.randint(0, 3))))
        finishing.append(simulation.add(prompt_tokens, random.randint(1, 48), tuple(tiles)))
        if random.random() < 0.2:
            finishing.remove(cancelled := random.choice(list(simulation.wanted)))
            simulation.remove(cancelled)
        for _ in range(random.randint(0, 5)):
            simulation.step()
    for _ in range(20_000):
        if simulation.wanted:
            simulation.step()
    assert not simulation.wanted
    assert simulation.scheduler.pool.free_count == blocks
    assert all(simulation.tiles_encoded.count(done) == len(done.tile_starts) for done in finishing)


def test_a_stream_gains_a_token_in_every_step_of_a_long_prompt_and_of_a_video():
    simulation = Simulation(Capacity(100, step_tokens=16))
    video = simulation.add(200, 1, tile_starts=(0, 50, 100, 150))
    long_prompt = simulation.add(500, 1)
    stream = simulation.add(1, 100)
    steps = 0
    while {video, long_prompt} & simulation.wanted.keys():
        simulation.step()
        steps += 1
        assert len(stream.tokens) == 1 + steps
    assert steps <= 700 // 14


def test_the_youngest_sequence_is_preempted_and_starts_again():
    simulation = Simulation(Capacity(2))
    old, young = simulation.add(BLOCK_TOKENS, 3), simulation.add(5, 3)
    assert set(simulation.step().spans) == {old, young}
    assert set(simulation.step().spans) == {old}
    simulation.step()
    span = simulation.step().spans[young]
    assert (span.start, span.length) == (0, 6)
