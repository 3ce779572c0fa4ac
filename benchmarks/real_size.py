"""Loads a checkpoint of Qwen3-8B's shape, and reports peak private memory, load times and tokens a second.

A checkpoint of random weights (16 GB) is written to FOLDER if there is none. Two processes load it in turn,
and the second finds the first one's packed weights. The exit status is 1 if that start is not 5 times as
quick, or if a peak passes 1.3 times the weights as the engine holds them, plus the KV cache that was used.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import choices
from tempfile import TemporaryDirectory

from benchmarks.harness import describe_processor
from benchmarks.memory import own_process, watching
from benchmarks.peers.drivers.handrail import generate, load
from benchmarks.random_weights import QWEN3_8B, count_layer_weights, write_checkpoint

BITS = {"int8": 8, "int4": 4.5}  # int8 has 8.5 on x86 without VNNI
PROMPT_TOKENS, NEW_TOKENS, LIMIT, SECOND_START = 48, 16, 1.3, 5


def held_bytes(weights: str) -> float:
    """The output layer is always int8, and the embeddings stay in bfloat16."""
    table = QWEN3_8B.vocab_size * QWEN3_8B.hidden_size
    return (count_layer_weights(QWEN3_8B) * BITS[weights] + table * (BITS["int8"] + 16)) / 8


def measure(folder: Path, weights: str) -> tuple[float, bool]:
    """The seconds that loading took, and whether the peak is within the limit."""
    with watching(own_process()) as readings:
        started = time.perf_counter()
        network = load(str(folder), weights)
        load_s = time.perf_counter() - started
        network.ops.finish_caching()
        prompt = choices(range(QWEN3_8B.vocab_size), k=PROMPT_TOKENS)
        [times] = generate(str(folder), weights, [prompt], NEW_TOKENS)["times"]
    cache = (PROMPT_TOKENS + NEW_TOKENS) * network.decoder.token_bytes
    held, peak = held_bytes(weights), max(readings)
    print(f"{describe_processor()}; {weights}: loaded in {load_s:.1f} s")
    decode_rate = (NEW_TOKENS - 1) / (times[-1] - times[0])
    print(f"prefill {PROMPT_TOKENS / times[0]:.1f} tokens/s, decode {decode_rate:.2f} tokens/s")
    print(f"weights {held / 1e9:.2f} GB, cache {cache / 1e9:.2f} GB")
    print(f"peak {peak / 1e9:.2f} GB, {peak / held:.2f}x the weights", flush=True)
    return load_s, peak <= LIMIT * held + cache


def start_twice(folder: Path, weights: str) -> bool:
    with TemporaryDirectory(dir=folder) as caches, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        os.environ["XDG_CACHE_HOME"] = caches
        (first_s, first_fits), (second_s, second_fits) = pool.map(measure, [folder] * 2, [weights] * 2)
    print(f"the second start is {first_s / second_s:.1f} times as quick")
    return first_fits and second_fits and first_s / second_s >= SECOND_START


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.real_size", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", choices=BITS, help="without it, the checkpoint is only written")
    options = parser.parse_args()
    if not (options.folder / "config.json").exists():
        write_checkpoint(QWEN3_8B, options.folder)
    sys.exit(options.weights is not None and not start_twice(options.folder, options.weights))


if __name__ == "__main__":
    main()
