"""What Ray adds to a request and to a token, what four replicas give, and how fast they come and go.

    python -m benchmarks.cluster

The handler waits and does not compute, so a small machine can stand in for four. It takes three minutes.
"""

import http.client
import json
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import psutil  # type: ignore[import-untyped]

from benchmarks.harness import describe_processor, served

TARGET = 3.5
WAIT_S = 0.1
CLIENTS = 16
TOKENS, TOKEN_GAP_S = 200, 0.01
HANDLER = """
import os, time

class EndpointHandler:
    def __init__(self, path):
        pass

    def __call__(self, data):
        order = data["inputs"]
        if "tokens" in order:
            return self.stream(order["tokens"], order["gap_s"])
        time.sleep(order["wait_s"])
        return {"replica": os.getppid()}

    def stream(self, count, gap_s):
        for _ in range(count):
            time.sleep(gap_s)
            yield {"sent_s": time.monotonic()}
"""
# `scaled` is loaded first, and then rests while the others are measured.
REPLICAS = {"one": "1", "four": "4", "scaled": "0:4"}


class Caller:
    """One connection. http.client costs less than httpx, and the client shares the cores."""

    def __init__(self, port: int, model: str) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        self._path = f"/models/{model}"

    def post(self, **order: float) -> http.client.HTTPResponse:
        body = json.dumps({"inputs": order})
        self._connection.request("POST", self._path, body.encode(), {"content-type": "application/json"})
        if (response := self._connection.getresponse()).status != 200:
            sys.exit(f"A request failed: {response.read()!r}")
        return response

    def ask(self, wait_s: float) -> int:
        return int(json.load(self.post(wait_s=wait_s))["replica"])

    def close(self) -> None:
        self._connection.close()


def load(port: int, model: str, wait_s: float, goes_on: Callable[[set[int]], bool]) -> tuple[float, set[int]]:
    """Returns the requests a second, and the replicas that answered."""
    replicas: set[int] = set()

    def client(_: int) -> int:
        with closing(Caller(port, model)) as caller:
            count = 0
            while goes_on(replicas):
                replicas.add(caller.ask(wait_s))
                count += 1
            return count

    began_s = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        total = sum(pool.map(client, range(CLIENTS)))
    return total / (time.monotonic() - began_s), replicas


def rate(port: int, model: str, wait_s: float, seconds: float) -> float:
    end_s = time.monotonic() + seconds
    return load(port, model, wait_s, lambda _: time.monotonic() < end_s)[0]


def overheads(port: int) -> dict[str, float]:
    with closing(Caller(port, "one")) as caller:
        times_s = []
        for _ in range(600):
            began_s = time.perf_counter()
            caller.ask(0)
            times_s.append(time.perf_counter() - began_s)
        lines = (line for line in caller.post(tokens=TOKENS, gap_s=TOKEN_GAP_S) if line.strip())
        delays_s = [time.monotonic() - _item(line)["sent_s"] for line in lines]
    return {
        "ms a request, median": 1000 * median(times_s[100:]),
        "ms from a token's yield to the client, median": 1000 * median(delays_s),
        f"requests/s with no wait, {CLIENTS} clients": rate(port, "one", 0, 3),
    }


def _item(line: bytes) -> Any:
    return json.loads(line[line.index(b"{") :])


def on_ray(port: int) -> tuple[dict[str, float], float]:
    began_s = time.monotonic()
    _, replicas = load(port, "scaled", WAIT_S, lambda seen: len(seen) < 4 and time.monotonic() < began_s + 90)
    rested_s = time.monotonic()
    print(f"under load, {len(replicas)} replicas of 0:4 had answered after {rested_s - began_s:.0f} s")
    processes = [psutil.Process(pid) for pid in replicas]
    print(f"a replica's own process holds {processes[0].memory_full_info().uss / 2**20:.0f} MiB")
    figures = overheads(port)
    ratios = []
    for number in range(1, 4):
        one, four = (rate(port, model, WAIT_S, 6) for model in ("one", "four"))
        ratios.append(four / one)
        print(f"round {number}: one replica {one:.1f} requests/s, four {four:.1f}: {four / one:.2f}x")
    if psutil.wait_procs(processes, timeout=120)[1] or len(replicas) < 4:
        sys.exit("The replicas did not follow the load.")
    print(f"none was left {time.monotonic() - rested_s:.0f} s after the load ended")
    with closing(Caller(port, "scaled")) as caller:
        began_s = time.monotonic()
        caller.ask(0)
        print(f"the first request after that took {time.monotonic() - began_s:.1f} s")
    return figures, median(ratios)


def main() -> None:
    print(f"{describe_processor()}; Ray {version('ray')}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "handler.py").write_text(HANDLER)
        with served(f"one={folder}") as client:
            alone = overheads(client.base_url.port or 80)
        tables = (f'[[models]]\nname="{name}"\ntarget="."\nreplicas="{n}"\n' for name, n in REPLICAS.items())
        (settings := Path(folder, "models.toml")).write_text("".join(tables))
        with served(str(settings), "--ray", "local", "--cpus", "0.1") as client:
            spread, ratio = on_ray(client.base_url.port or 80)
    for name, figure in alone.items():
        print(f"{name}: {figure:.2f} without Ray, {spread[name]:.2f} with it")
    print(f"four replicas give {ratio:.2f}x one; the target is {TARGET}x")
    sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()
