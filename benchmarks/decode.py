"""One greedy stream of tokens: Handrail over HTTP against transformers' `generate()` in float32.

Each side is timed from its first new token to its last, so reading the prompt does not count.
"""

import argparse
import json
import sys
import time
from typing import Any

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation.streamers import BaseStreamer

from benchmarks.harness import Sample, compare, served

MESSAGES = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


class Stopwatch(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # the prompt's


def generate(model: Any, inputs: Any, tokens: int) -> Sample:
    stopwatch = Stopwatch()
    model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=[], streamer=stopwatch)
    return _sample(stopwatch.times, len(stopwatch.times), tokens)


def stream(client: httpx.Client, tokens: int) -> Sample:
    body = {"messages": MESSAGES, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    times = []
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if any(
                    choice["delta"].get("content") or choice["finish_reason"] for choice in chunk["choices"]
                ):
                    times.append(time.perf_counter())
    return _sample(times, chunk["usage"]["completion_tokens"], tokens)


def _sample(times: list[float], generated: int, asked: int) -> Sample:
    if generated != asked:
        raise RuntimeError(f"{generated} tokens were generated, not {asked}.")
    seconds = times[-1] - times[0]
    return Sample(seconds, f"{(generated - 1) / seconds:.1f} tokens a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--target", type=float, default=4.0, help="the lowest ratio that passes")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(options.model).apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    with served(options.model, "--weights", options.weights) as client:
        generate(model, inputs, 8)
        stream(client, 8)
        is_reached = compare(
            lambda: generate(model, inputs, options.tokens),
            lambda: stream(client, options.tokens),
            options.rounds,
            options.target,
        )
    sys.exit(not is_reached)


if __name__ == "__main__":
    main()
