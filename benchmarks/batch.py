"""A batch job against 16 clients of a server, on the same bodies. Neither time includes the load.

python -m benchmarks.batch TARGET
"""

import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import handrail
from benchmarks.harness import describe_machine, served
from benchmarks.peers.text import WORDS

REQUESTS, PROMPT_WORDS, NEW_TOKENS, CLIENTS = 96, 32, 32, 16


def make_bodies(count: int, seed: int) -> list[dict[str, object]]:
    chance = random.Random(seed)
    options = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    return [{"prompt": chance.choices(WORDS, k=PROMPT_WORDS), **options} for _ in range(count)]


def time_clients(target: str) -> float:
    with served(target) as client, ThreadPoolExecutor(CLIENTS) as pool:

        def send(body: dict[str, object]) -> int:
            reply = client.post("/v1/completions", json=body).raise_for_status()
            return int(reply.json()["usage"]["completion_tokens"])

        list(pool.map(send, make_bodies(2, seed=0)))
        started = time.perf_counter()
        return sum(pool.map(send, make_bodies(REQUESTS, seed=1))) / (time.perf_counter() - started)


def time_job(target: str) -> float:
    with handrail.load(target) as model, tempfile.TemporaryDirectory() as folder:

        def answer(bodies: list[dict[str, object]]) -> int:
            (file := Path(folder, "bodies.jsonl")).write_text("\n".join(map(json.dumps, bodies)))
            return sum(result["answer"]["usage"]["completion_tokens"] for result in model.batch(file))

        answer(make_bodies(2, seed=0))
        started = time.perf_counter()
        return answer(make_bodies(REQUESTS, seed=1)) / (time.perf_counter() - started)


if __name__ == "__main__":
    print(describe_machine())
    print(f"{CLIENTS} clients: {time_clients(sys.argv[1]):.0f} tokens/s")
    print(f"batch job:  {time_job(sys.argv[1]):.0f} tokens/s")
