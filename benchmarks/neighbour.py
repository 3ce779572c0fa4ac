"""Decodes one stream through a server, alone and beside one busy process, and then leaves the server idle.

The exit status is 1 if the busy process costs more than one core's share, by more than a quarter for noise.
"""

import subprocess
import sys
import time
from statistics import median

from benchmarks.completions import complete
from benchmarks.harness import describe_processor, served
from benchmarks.memory import child_processes
from benchmarks.peers.drivers.jobs import THREADS
from benchmarks.peers.models import TEXT_MODELS, checkpoint

ROUNDS, NEW_TOKENS, IDLE_S, NOISE = 3, 128, 2, 1.25


def cpu_seconds() -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in child_processes()))


def main() -> None:
    alone, beside = [], []
    with served(str(checkpoint(TEXT_MODELS["135m"])), "--weights", "int8", "--draft", "none") as client:
        complete(client, 8, 8)
        for _ in range(ROUNDS):
            alone.append(NEW_TOKENS / complete(client, 8, NEW_TOKENS))
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    beside.append(NEW_TOKENS / complete(client, 8, NEW_TOKENS))
                finally:
                    busy.kill()
        before = cpu_seconds()
        time.sleep(IDLE_S)
        idle_share = (cpu_seconds() - before) / IDLE_S
    share = median(beside) / median(alone)
    print(describe_processor())
    print(f"alone {median(alone):.0f} tokens/s, beside a busy process {median(beside):.0f}: {share:.0%}")
    print(f"idle: {idle_share:.1%} of a core")
    sys.exit(share * NOISE < max(1 - 1 / THREADS, 0.5))


if __name__ == "__main__":
    main()
