"""faster-whisper in its own environment. Each line of input is a job, and each line of output its result."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from time import perf_counter
from typing import Any

from faster_whisper import BatchedInferencePipeline, WhisperModel  # type: ignore[import-not-found]

_DECODING = {
    "beam_size": 1,
    "temperature": 0,
    "language": "en",
    "without_timestamps": False,
    "condition_on_previous_text": False,
}


@cache
def _load(workers: int) -> Any:
    threads = max(len(os.sched_getaffinity(0)) // workers, 1)
    return WhisperModel(sys.argv[1], "cpu", compute_type="int8", cpu_threads=threads, num_workers=workers)


def _transcribe(model: Any, file: str) -> str:
    return "".join(segment.text for segment in model.transcribe(file, **_DECODING)[0])


def main() -> None:
    for line in sys.stdin:
        files, is_batched, workers = json.loads(line)
        model = BatchedInferencePipeline(_load(workers)) if is_batched else _load(workers)
        started_s = perf_counter()
        with ThreadPoolExecutor(workers) as pool:
            texts = list(pool.map(partial(_transcribe, model), files))
        print(json.dumps([perf_counter() - started_s, texts]), flush=True)


if __name__ == "__main__":
    main()
