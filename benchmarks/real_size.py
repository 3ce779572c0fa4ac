"""Loads a checkpoint of Qwen3-8B's shape, and reports peak private memory, load times and tokens a second.

A checkpoint of random weights (16 GB) is written to FOLDER if there is none. Two processes load it in turn,
and the second finds the first one's packed weights. The exit status is 1 if that start is not 5 times as
quick, or if a peak passes 1.3 times the weights as the engine holds them, plus the KV cache that was used.
"""

import argparse
import json
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import choices
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from transformers import Qwen3Config

from benchmarks.harness import describe_processor
from benchmarks.memory import own_process, watching
from benchmarks.peers.drivers.handrail import generate, load

LAYERS, WIDTH, INNER, HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 36, 4096, 12288, 32, 8, 128, 151936
MATRICES = {
    "self_attn.q_proj": (HEADS * HEAD_SIZE, WIDTH),
    "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, WIDTH),
    "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, WIDTH),
    "self_attn.o_proj": (WIDTH, HEADS * HEAD_SIZE),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}
NORMS = {
    "input_layernorm": WIDTH,
    "post_attention_layernorm": WIDTH,
    "self_attn.q_norm": HEAD_SIZE,
    "self_attn.k_norm": HEAD_SIZE,
}
BITS = {"int8": 8, "int4": 4.5}  # int8 has 8.5 on x86 without VNNI
PROMPT_TOKENS, NEW_TOKENS, LIMIT, SECOND_START = 48, 16, 1.3, 5


def random_matrix(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)


def write_checkpoint(folder: Path) -> None:
    """Every layer has the same values, which are slow to draw."""
    folder.mkdir(parents=True, exist_ok=True)
    layer = {name: random_matrix(*shape) for name, shape in MATRICES.items()}
    layer |= {name: torch.ones(size) for name, size in NORMS.items()}
    table = random_matrix(VOCABULARY, WIDTH)
    shards = [{"model.embed_tokens": table}, {"lm_head": table, "model.norm": torch.ones(WIDTH)}]
    shards += [{f"model.layers.{at}.{name}": layer[name] for name in layer} for at in range(LAYERS)]
    files: dict[str, str] = {}
    for number, shard in enumerate(shards):
        weights, file = {f"{name}.weight": shard[name] for name in shard}, f"model-{number}.safetensors"
        save_file(weights, folder / file)
        files |= dict.fromkeys(weights, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_SIZE}
    Qwen3Config.from_dict({"num_hidden_layers": LAYERS, **sizes, **heads}).save_pretrained(folder)


def held_bytes(weights: str) -> float:
    """The output layer is always int8, and the embeddings stay in bfloat16."""
    layers = LAYERS * sum(outputs * inputs for outputs, inputs in MATRICES.values())
    return (layers * BITS[weights] + VOCABULARY * WIDTH * (BITS["int8"] + 16)) / 8


def measure(folder: Path, weights: str) -> tuple[float, bool]:
    """The seconds that loading took, and whether the peak is within the limit."""
    with watching(own_process()) as readings:
        started = time.perf_counter()
        network = load(str(folder), weights)
        load_s = time.perf_counter() - started
        network.ops.finish_caching()
        prompt = choices(range(VOCABULARY), k=PROMPT_TOKENS)
        [times] = generate(str(folder), weights, [prompt], NEW_TOKENS)["times"]
    cache = (PROMPT_TOKENS + NEW_TOKENS) * LAYERS * KV_HEADS * HEAD_SIZE * 8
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
        write_checkpoint(options.folder)
    sys.exit(options.weights is not None and not start_twice(options.folder, options.weights))


if __name__ == "__main__":
    main()
