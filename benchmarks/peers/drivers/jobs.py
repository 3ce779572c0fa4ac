"""A driver's side of the conversation: a line of JSON for each job, and one for each answer."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy
from numpy.typing import NDArray

THREADS = len(os.sched_getaffinity(0))


class Streams:
    """The tokens that each prompt was given, and when."""

    def __init__(self, count: int) -> None:
        self.tokens: list[list[int]] = [[] for _ in range(count)]
        self._times: list[list[float]] = [[] for _ in range(count)]
        self._started = time.perf_counter()

    def record(self, step: dict[int, int]) -> None:
        now = time.perf_counter() - self._started
        for stream, token in step.items():
            self.tokens[stream].append(token)
            self._times[stream].append(now)

    def answer(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "times": self._times}


def random_frame(seed: int, side: int) -> NDArray[numpy.uint8]:
    """[side, side, 3] of smooth waves, which survive the resampling that llama.cpp gives every picture."""
    across, down, phase = numpy.random.default_rng(seed).uniform(10, 40, (3, 3))
    y, x = numpy.mgrid[:side, :side][..., None] / side
    waves: NDArray[numpy.float64] = numpy.sin(across * x + phase) * numpy.cos(down * y + phase)
    return (128 + 120 * waves).astype(numpy.uint8)


def normalise(frame: NDArray[numpy.uint8]) -> NDArray[numpy.float32]:
    return numpy.ascontiguousarray(frame.transpose(2, 0, 1) / 127.5 - 1, dtype=numpy.float32)


def time_tower(encode: Callable[[], Any]) -> dict[str, Any]:
    started = time.perf_counter()
    embeddings = numpy.asarray(encode())
    return {"seconds": time.perf_counter() - started, "embeddings": embeddings.ravel().tolist()}


def serve(version: str, *jobs: Callable[..., dict[str, Any]]) -> None:
    """Each job is asked for by its function's name."""
    by_name = {job.__name__: job for job in jobs}
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # whatever the engine prints goes to the log
        for line in sys.stdin:
            arguments = json.loads(line)
            answer = by_name[arguments.pop("job")](**arguments)
            print(json.dumps({**answer, "version": version}), file=answers, flush=True)
