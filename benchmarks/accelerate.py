"""Unchanged handlers under --accelerate, against the same handlers served without it.

The text handler loads a hard-coded base model and the adapter in its own folder. It is given SmolLM2-135M
and a rank-16 adapter with random weights. It is also given granite-4.0-350m, which runs through
transformers' modules. No prompt is sent to a server twice.

--encoders serves `encoder_handler/`, which needs espeak-ng for its speech and ffmpeg to read that.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import httpx
import numpy
import peft
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer

from benchmarks.harness import Sample, compare, served
from benchmarks.random_weights import without_weights
from benchmarks.video import request_about

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
NEW_TOKENS = 64
CLIENTS = 16
# For each base: the flags, the clients, and how many times faster it must be.
_ROWS = {
    BASE: [(["--accelerate"], 1, 5), (["--accelerate", "--overlap"], CLIENTS, 15)],
    GRANITE: [(["--accelerate", "--weights", "int8"], 1, 4)],
}
QUESTIONS = ("Describe this video.", "Where does this take place?")
_ANIMALS = ("Otters", "Bees", "Whales", "Foxes", "Owls", "Ants", "Horses", "Crabs", "Wolves", "Bats")
_TOPICS = ("food", "homes", "senses", "young", "travels", "enemies", "history", "sleep", "bodies", "sounds")


def save_adapter(base: str, folder: Path) -> None:
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(without_weights(AutoConfig.from_pretrained(base)), config)
    for name, layer in model.named_modules():
        if name.endswith(".lora_A.default"):
            layer.to_empty(device="cpu").reset_parameters()
        elif name.endswith(".lora_B.default"):  # PEFT starts these at zero
            layer.to_empty(device="cpu").weight.data.normal_(std=0.01)
    model.save_pretrained(str(folder), save_embedding_layers=False)


def prompts(repository: str) -> Iterator[str]:
    # Without its chat template, Granite takes a bare request for a finished text.
    opening = " Once upon a time," if repository == GRANITE else ""
    return (
        f"{animal} and their {topic}: tell me a long story about them.{opening}"
        for topic, animal in product(_TOPICS, _ANIMALS)
    )


def write(client: httpx.Client, prompt: str, *, samples: bool = False) -> str:
    body = {"inputs": prompt, "parameters": {"max_new_tokens": NEW_TOKENS, "do_sample": samples}}
    (answer,) = client.post("/", json=body).raise_for_status().json()
    if "error" in answer:
        sys.exit(f"The handler failed: {answer['error']}")
    return str(answer["generated_text"])


def write_together(
    client: httpx.Client,
    unused: Iterator[str],
    count: int,
    length: Callable[[str], int],
    *,
    samples: bool = False,
) -> Sample:
    """Seconds for each NEW_TOKENS written, so that a reply which ends early earns nothing."""
    chosen = [next(unused) for _ in range(count)]
    with ThreadPoolExecutor(count) as pool:
        started = time.perf_counter()
        replies = list(pool.map(partial(write, client, samples=samples), chosen))
        seconds = time.perf_counter() - started
    if not (tokens := sum(map(length, replies))):
        sys.exit("The model wrote nothing, so there is no speed to measure.")
    return Sample(seconds * NEW_TOKENS / tokens, f"{tokens} tokens, {tokens / seconds:.1f} a second")


def watch(client: httpx.Client, clip: Path, question: str) -> Sample:
    request = request_about(clip, question)
    started = time.perf_counter()
    transcript = client.post("/", json=request).raise_for_status().json()["generated_text"]
    return Sample(time.perf_counter() - started, transcript.rpartition("Assistant: ")[2])


def is_same(subject: str, theirs: str, ours: str) -> bool:
    print(f"\n{subject}, --weights exact: {'the same text' if ours == theirs else f'{ours!r} differs from'}")
    print(repr(theirs))
    return ours == theirs


def measure_text(handler: Path, hard_coded_id: str, repository: str, rounds: int) -> Iterator[bool]:
    base = snapshot_download(repository, allow_patterns=["*.json", "*.jinja", "model.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(base)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(handler / "handler.py", folder)
        save_adapter(base, Path(folder))
        serve = partial(served, folder, "--alias", f"{hard_coded_id}={base}")
        with serve() as plain:
            story = "Tell me a long story about a lighthouse."
            with serve("--accelerate", "--weights", "exact") as exact:
                yield is_same(repository, write(plain, story), write(exact, story))
            for flags, count, target in _ROWS[repository]:
                print(f"\n{repository}, {count} at a time, {' '.join(flags)}")
                with serve(*flags) as fast:
                    write(fast, story)
                    theirs, ours = (
                        partial(
                            write_together,
                            client,
                            prompts(repository),
                            count,
                            lambda text: len(tokenizer.encode(text)),
                        )
                        for client in (plain, fast)
                    )
                    yield compare(theirs, ours, rounds, target)


def measure_video(handler: Path, clip: Path, rounds: int) -> Iterator[bool]:
    """Each round has a new accelerated server, and its first request is timed. The peer is warm."""
    first, second = QUESTIONS

    def watch_afresh(*questions: str) -> Sample:
        with served(str(handler), "--accelerate") as fast:
            return [watch(fast, clip, question) for question in questions][-1]

    with served(str(handler)) as plain:
        with served(str(handler), "--accelerate", "--weights", "exact") as exact:
            yield is_same("Video", watch(plain, clip, first).note, watch(exact, clip, first).note)
        print("\nVideo, the first question")
        yield compare(partial(watch, plain, clip, first), partial(watch_afresh, first), rounds, 1.5)
        print("\nVideo, another question about the same clip")
        yield compare(partial(watch, plain, clip, second), partial(watch_afresh, first, second), rounds, 8)


def encoder_requests() -> dict[str, tuple[dict[str, Any], int]]:
    """For each row, a request and how often a round sends it."""
    sentences = prompts(BASE)
    mixed = [" ".join(next(sentences) for _ in range(1 + number % 5)) for number in range(32)]
    speech = "The train left late, because snow had covered the bridge. Nobody knew how long it would take."
    command = ["espeak-ng", "-v", "en-us", "-s", "147", "--stdout", speech]
    sound = subprocess.run(command, capture_output=True, check=True).stdout
    return {
        "SentenceTransformer, 32 texts of 1 to 5 sentences": ({"json": {"inputs": mixed}}, 3),
        "SentenceTransformer, a query of 2 words": ({"json": {"inputs": ["Otter food"]}}, 40),
        "Classification pipeline, 5 sentences": ({"json": {"inputs": mixed[4]}}, 10),
        "Whisper pipeline, 2 sentences": ({"content": sound, "headers": {"Content-Type": "audio/wav"}}, 1),
    }


def send_repeatedly(client: httpx.Client, request: dict[str, Any], count: int) -> Sample:
    started = time.perf_counter()
    for _ in range(count):
        client.post("/", **request).raise_for_status()
    seconds = time.perf_counter() - started
    return Sample(seconds, f"{1000 * seconds / count:.1f} ms a request")


def measure_encoders(rounds: int) -> Iterator[bool]:
    """The flag must never cost time, so each target is 1, less the noise of a call that falls back."""
    handler, requests = str(Path(__file__).with_name("encoder_handler")), encoder_requests()
    with served(handler) as plain:
        expected = {row: plain.post("/", **request).json() for row, (request, _) in requests.items()}
        for weights in ("auto", "int8"):
            with served(handler, "--accelerate", "--weights", weights) as fast:
                for row, (request, count) in requests.items():
                    answer = fast.post("/", **request).raise_for_status().json()
                    if isinstance(answer, str):
                        difference = float(answer != expected[row])
                    else:
                        difference = float(numpy.abs(numpy.subtract(answer, expected[row])).max())
                    print(f"\n{row}, --weights {weights}; largest difference {difference:.1e}")
                    yield weights != "auto" or difference < 1e-4
                    theirs, ours = (partial(send_repeatedly, one, request, count) for one in (plain, fast))
                    yield compare(theirs, ours, rounds, 0.95)
                print("calls:", fast.get("/info").json()["generate_calls"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text-handler", type=Path, help="a folder whose handler.py loads a PEFT adapter")
    parser.add_argument("--base-id", default="Qwen/Qwen3-8B", help="the base model that it names")
    parser.add_argument("--base", choices=_ROWS, help="the only model to give it")
    parser.add_argument("--video-handler", type=Path, help="a folder whose handler.py runs SmolVLM2")
    parser.add_argument("--clip", type=Path)
    parser.add_argument("--encoders", action="store_true", help="embeddings, a classifier and Whisper")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 7))
    options = parser.parse_args()
    chosen = options.text_handler or options.video_handler or options.encoders
    if not chosen or bool(options.video_handler) != bool(options.clip):
        parser.error("give --text-handler, --video-handler with --clip, --encoders, or several of them")
    results: list[bool] = []
    if options.text_handler:
        for repository in [options.base] if options.base else _ROWS:
            results += measure_text(options.text_handler, options.base_id, repository, options.rounds)
    if options.video_handler:
        results += measure_video(options.video_handler, options.clip, options.rounds)
    if options.encoders:
        results += measure_encoders(options.rounds)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
