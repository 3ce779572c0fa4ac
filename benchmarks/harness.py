"""What the benchmarks share: a Handrail server on loopback, and rounds that alternate with a peer."""

import os
import platform
import re
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median
from threading import Thread

import httpx

_FEATURES = ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8", "asimddp", "i8mm")
# The variable holds torch and Handrail to it. The benchmarks then do the same for the peers.
IS_HELD_TO_AVX2 = os.environ.get("ATEN_CPU_CAPABILITY") == "avx2"


@dataclass(frozen=True, slots=True)
class Sample:
    seconds: float
    note: str


@contextmanager
def served(target: str, *flags: str, watch: Callable[[str], object] = str) -> Iterator[httpx.Client]:
    """A new server, which has answered nothing yet. `watch` is given each line of its log."""
    command = [sys.executable, "-m", "handrail", "serve", target, *flags, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        assert server.stdout is not None
        log = _watched(server.stdout, watch)
        try:
            url = _await_url(log)
            Thread(target=deque, args=(log, 0), daemon=True).start()  # a full pipe would stall the server
            with httpx.Client(base_url=url, timeout=900, trust_env=False) as client:
                yield client
        finally:
            server.terminate()


def _watched(log: Iterator[str], watch: Callable[[str], object]) -> Iterator[str]:
    for line in log:
        watch(line)
        yield line


def _await_url(log: Iterator[str]) -> str:
    lines = []
    for line in log:
        if ready := re.match(r"Ready at (\S+)\. ", line):
            return ready[1]
        lines.append(line)
    sys.exit(f"The server did not start:\n{''.join(lines)}")


def compare(peer: Callable[[], Sample], ours: Callable[[], Sample], rounds: int, target: float) -> bool:
    """Print every round and the ratio of the medians. Returns whether that reaches the target."""
    print(describe_machine())
    sides = [("peer", peer), ("Handrail", ours)]
    seconds: dict[str, list[float]] = {name: [] for name, _ in sides}
    for number in range(1, rounds + 1):
        for name, measure in sides if number % 2 else reversed(sides):
            sample = measure()
            seconds[name].append(sample.seconds)
            print(f"round {number}  {name:8}  {sample.seconds:7.3f} s  {sample.note}", flush=True)
    theirs, own = (median(times) for times in seconds.values())
    ratios = [first / second for first, second in zip(*seconds.values(), strict=True)]
    print(f"medians: peer {theirs:.3f} s, Handrail {own:.3f} s")
    print(f"ratio: {theirs / own:.2f}x (rounds: {min(ratios):.2f}x to {max(ratios):.2f}x)")
    if theirs / own < target:
        print(f"That is below the target of {target}x.")
    return theirs / own >= target


def describe_processor() -> str:
    file = Path("/proc/cpuinfo")
    facts = file.read_text() if file.exists() else ""
    named = re.search(r"model name\s*: (.*)", facts)
    features = ", ".join(flag for flag in _FEATURES if flag in facts.split()) or "no vector extensions known"
    if IS_HELD_TO_AVX2:
        features = "held to AVX2"
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return f"{named[1] if named else platform.machine()} ({features}), {cpus} CPUs"


def describe_machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"{describe_processor()}; {libraries}"
