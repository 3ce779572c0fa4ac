"""What every side is asked to do, and the figures that its tokens give."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

STREAMS, CLIENTS = 64, 16

Figures = dict[str, Any]
# A row's function prepares and warms up, yields what is to be timed, and then tidies up.
Prepared = Iterator[Callable[[], Figures]]


@dataclass(frozen=True, slots=True)
class Size:
    device: str
    prompt_tokens: int
    new_tokens: int
    prefill_tokens: int
    matrix_side: int


REAL = Size("cuda", prompt_tokens=512, new_tokens=128, prefill_tokens=4096, matrix_side=8192)
TOY = Size("cpu", prompt_tokens=8, new_tokens=16, prefill_tokens=64, matrix_side=128)


@dataclass(frozen=True, slots=True)
class Settings:
    size: Size
    rows: tuple[str, ...]
    folder: Path  # it is deleted afterwards
    handler: Path
    base_id: str
    cache_bytes: int | None


def random_prompts(count: int, length: int, vocabulary: int, seed: int = 0) -> list[list[int]]:
    draw = Random(seed).choices
    return [draw(range(vocabulary), k=length) for _ in range(count)]


def summarise(tokens: list[list[int]], times: list[list[float]], new_tokens: int) -> Figures:
    """Decoding is from when the last stream has its first token until the first one ends."""
    if wrong := {len(stream) for stream in tokens} - {new_tokens}:
        raise RuntimeError(f"A stream has {min(wrong)} tokens, not {new_tokens}.")
    job_s = max(stream[-1] for stream in times)
    figures: Figures = {"job_s": job_s, "job_tokens_per_s": len(tokens) * new_tokens / job_s}
    start, end = max(stream[0] for stream in times), min(stream[-1] for stream in times)
    if start < end:
        rate = sum(start < moment <= end for stream in times for moment in stream) / (end - start)
        figures |= {"decode_tokens_per_s": rate, "step_ms": 1000 * len(tokens) / rate}
    return figures | {"first_tokens": [stream[0] for stream in tokens]}
