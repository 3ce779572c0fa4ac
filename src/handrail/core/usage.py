"""The names of the figures in `Activity.usage`, and the counts of generation that go there.

Each is a plain number that can be summed over a model's copies, so a histogram is one for each bucket.
"""

from bisect import bisect_left

from handrail.core.phases import TokenCounts

PROMPT_TOKENS = "prompt_tokens"
CACHED_TOKENS = "cached_tokens"  # of the prompts
GENERATED_TOKENS = "generated_tokens"
KV_BLOCKS = "kv_blocks"
KV_BLOCKS_USED = "kv_blocks_used"
WAITING_SEQUENCES = "waiting_sequences"
VISION_LOOKUPS = "vision_lookups"
VISION_HITS = "vision_hits"
DRAFTED_TOKENS = "drafted_tokens"
ACCEPTED_TOKENS = "accepted_tokens"  # of those drafted
MEMORY_BYTES = "memory_bytes"
LOADS = "loads"
LEVELS = frozenset({KV_BLOCKS, KV_BLOCKS_USED, WAITING_SEQUENCES, MEMORY_BYTES})  # the others only ever grow

FIRST_TOKEN_S = "first_token_s"  # the sum
FIRST_TOKEN_BOUNDS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
# Each holds its own count only, and the last has no upper bound.
FIRST_TOKEN_BUCKETS = tuple(f"first_tokens_{index}" for index in range(len(FIRST_TOKEN_BOUNDS_S) + 1))


class GenerationCounts:
    def __init__(self) -> None:
        names = (PROMPT_TOKENS, CACHED_TOKENS, GENERATED_TOKENS, FIRST_TOKEN_S, *FIRST_TOKEN_BUCKETS)
        self.values = dict.fromkeys(names, 0.0)

    def count_first_token(self, seconds: float) -> None:
        self.values[FIRST_TOKEN_S] += seconds
        self.values[FIRST_TOKEN_BUCKETS[bisect_left(FIRST_TOKEN_BOUNDS_S, seconds)]] += 1

    def count_tokens(self, *, prompt: int, cached: int, generated: int) -> None:
        self.values[PROMPT_TOKENS] += prompt
        self.values[CACHED_TOKENS] += cached
        self.values[GENERATED_TOKENS] += generated

    def count(self, first_token_s: float | None, tokens: TokenCounts | None) -> None:
        """A generation that has ended, in whatever way. One that had no first token adds nothing."""
        if first_token_s is not None and tokens:
            self.count_first_token(first_token_s)
            self.count_tokens(prompt=tokens.prompt, cached=tokens.cached, generated=tokens.generated)
