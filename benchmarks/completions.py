"""A request for an exact number of tokens, with a prompt that no cache holds."""

import time
from random import choices

import httpx

from benchmarks.peers.text import WORDS


def complete(client: httpx.Client, prompt_tokens: int, new_tokens: int) -> float:
    """Returns the seconds that it took."""
    request = {"prompt": choices(WORDS, k=prompt_tokens), "max_tokens": new_tokens, "temperature": 0}
    started = time.perf_counter()
    answer = client.post("/v1/completions", json={**request, "ignore_eos": True}).raise_for_status().json()
    if (written := answer["usage"]["completion_tokens"]) != new_tokens:
        raise RuntimeError(f"The server wrote {written} tokens, not {new_tokens}.")
    return time.perf_counter() - started
