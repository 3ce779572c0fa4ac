"""Gives a server the usual load and then ten times as much, and reports how time and private memory grow.

The exit status is 1 if either grows faster than the work, by more than a quarter for noise.
"""

import argparse
import base64
import io
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

import av
import httpx

from benchmarks.completions import complete
from benchmarks.harness import describe_processor, served
from benchmarks.memory import child_processes, watching
from benchmarks.peers.drivers.jobs import random_frame
from benchmarks.peers.models import TEXT_MODELS, VISION_MODEL, checkpoint

NOISE = 1.25
# In SmolLM2-135M, attending to so many keys takes as many operations as a token's matrix products.
KEYS_LIKE_PRODUCTS = 3072


@dataclass(frozen=True, slots=True)
class Load:
    model: str
    usual: int
    send: Callable[[httpx.Client, int], object]
    work: Callable[[int], float] = float
    weights: str = "auto"
    repeats: int = 1  # of which the median counts


def make_clip(frame_count: int) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", rate=1, width=256, height=256)
        for index in range(frame_count):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(random_frame(index, 256))))
        output.mux(stream.encode())
    return file.getvalue()


def send_prompt(client: httpx.Client, tokens: int) -> None:
    complete(client, tokens, 1)


def prompt_work(tokens: int) -> float:
    return tokens * (1 + tokens / 2 / KEYS_LIKE_PRODUCTS)


def send_clip(client: httpx.Client, frame_count: int) -> None:
    url = f"data:video/mp4;base64,{base64.b64encode(make_clip(frame_count)).decode()}"
    content = [{"type": "text", "text": "What is this?"}, {"type": "video_url", "video_url": {"url": url}}]
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    client.post("/v1/chat/completions", json=request).raise_for_status()


def send_together(client: httpx.Client, count: int) -> None:
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda _: complete(client, 32, 32), range(count)))


LOADS = {
    # Attention is not in 8 bits, so only with exact weights do all operations cost the same.
    "prompt": Load(TEXT_MODELS["135m"], 256, send_prompt, prompt_work, repeats=5),
    "prompt-exact": Load(TEXT_MODELS["135m"], 256, send_prompt, prompt_work, "exact", repeats=5),
    "frames": Load(VISION_MODEL, 5, send_clip),
    "clients": Load(TEXT_MODELS["135m"], 16, send_together),
}


def measure(load: Load, size: int) -> tuple[float, int, int]:
    """Seconds, the bytes of the idle server, and those at its peak."""
    with served(str(checkpoint(load.model)), "--weights", load.weights) as client:
        load.send(client, 1)
        with watching(child_processes()) as readings:
            seconds = timeit.repeat(
                lambda: load.send(client, size), "gc.enable()", repeat=load.repeats, number=1
            )
            return median(seconds), readings[0], max(readings)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("load", choices=LOADS)
    load = LOADS[name := parser.parse_args().load]
    print(describe_processor())
    results = {size: measure(load, size) for size in (load.usual, 10 * load.usual)}
    for size, (seconds, idle, peak) in results.items():
        print(f"{name} {size}: {seconds:.2f} s, {idle / 1e6:.0f} MB idle, {peak / 1e6:.0f} MB at the peak")
    (short, _, low), (long, _, high) = results.values()
    work = load.work(10 * load.usual) / load.work(load.usual)
    print(f"work {work:.1f}x, time {long / short:.1f}x, memory {high / low:.2f}x")
    sys.exit(max(long / short, high / low) > NOISE * work)


if __name__ == "__main__":
    main()
