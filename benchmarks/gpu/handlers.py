"""An unchanged handler that samples from a base model and its adapter, behind real servers."""

import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from random import Random
from statistics import median
from string import ascii_lowercase

import httpx

from benchmarks.accelerate import NEW_TOKENS, save_adapter, write_together
from benchmarks.gpu.models import release_memory, text_config
from benchmarks.gpu.workload import CLIENTS, Figures, Prepared, Settings
from benchmarks.harness import served
from benchmarks.random_weights import write_checkpoint
from tests.support.tokenizers import make_tokenizer

_ACCELERATE = ("--accelerate", "--draft", "none", "--cache-memory", "2GiB")  # three servers share the card
_FLAGS = {
    "handler-plain": (),
    "handler-accelerate": _ACCELERATE,
    "handler-overlap": (*_ACCELERATE, "--overlap"),
}
_CLIENTS = {"handler-plain": 1, "handler-accelerate": 1, "handler-overlap": CLIENTS}
_PROMPT_WORDS = 32
_servers = ExitStack()  # they end with this process's other children


@cache
def write_folders(settings: Settings) -> None:
    base, own, config = settings.folder / "base", settings.folder / "handler", text_config(settings.size)
    write_checkpoint(config, base, settings.size.device)
    release_memory()
    make_tokenizer(config.vocab_size).save_pretrained(base)
    save_adapter(str(base), own)
    shutil.copy(settings.handler / "handler.py", own)


def serve(settings: Settings, row: str) -> Prepared:
    client, prompts = _start_servers(settings)[row].result()
    rounds = 3 if _FLAGS[row] else 1
    yield lambda: _measure(client, prompts, _CLIENTS[row], rounds)


@cache
def _start_servers(settings: Settings) -> dict[str, Future[tuple[httpx.Client, Iterator[str]]]]:
    """They load and warm up side by side, and are all idle when this returns."""
    write_folders(settings)
    with ThreadPoolExecutor(len(_FLAGS)) as pool:
        return {row: pool.submit(_start, settings, row) for row in _FLAGS if row in settings.rows}


def _start(settings: Settings, row: str) -> tuple[httpx.Client, Iterator[str]]:
    def show_notice(line: str) -> None:
        if "accelerate:" in line:  # it says whether the engine took the model
            print(f"  ({row}: {line.strip()})", flush=True)

    flags = ("--alias", f"{settings.base_id}={settings.folder / 'base'}", *_FLAGS[row])
    client = _servers.enter_context(served(str(settings.folder / "handler"), *flags, watch=show_notice))
    prompts = _prompts()
    _measure(client, prompts, _CLIENTS[row], rounds=1)
    return client, prompts


def _prompts() -> Iterator[str]:
    """Each word is one token, so whatever a server prepared for the first one's lengths serves the rest."""
    draw = Random(0).choices
    while True:
        yield " ".join("".join(draw(ascii_lowercase, k=2)) for _ in range(_PROMPT_WORDS))


def _measure(client: httpx.Client, prompts: Iterator[str], count: int, rounds: int) -> Figures:
    samples = [write_together(client, prompts, count, _count_tokens, samples=True) for _ in range(rounds)]
    return {"tokens_per_s": NEW_TOKENS / median(sample.seconds for sample in samples)}


def _count_tokens(reply: str) -> int:
    if (count := len(reply.split())) != NEW_TOKENS:
        raise RuntimeError(f"A reply has {count} words, not {NEW_TOKENS}: {reply!r}")
    return count
