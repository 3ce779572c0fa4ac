"""The server under the soak: its processes, what they hold, and the killing of its workers."""

import asyncio
import math
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil  # type: ignore[import-untyped]
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.memory import private_bytes
from benchmarks.soak.models import write_models
from benchmarks.soak.verdict import Holdings, Snapshot

KILL_EVERY_S = 20.0
_START_S = 300.0
_SETTLE_S = 20.0
_FLAGS = ("--port=0", "--grpc-port=0", "--cache-memory=1MiB")  # so small that blocks are evicted


class Server:
    def __init__(self, process: "subprocess.Popen[bytes]", folder: Path) -> None:
        self._log_file = folder / "log"
        self.url = await_log(process, self._log_file, r"Ready at (\S+)\. ")
        self.grpc_address = await_log(process, self._log_file, r"gRPC is at (\S+)\.")
        self.kills = 0
        self._front = psutil.Process(process.pid)
        self._killed_at_s = -math.inf
        self._until_kill_s = KILL_EVERY_S / 2
        named = {file.parent.name: int(file.read_text()) for file in folder.glob("*/pid")}
        # The two engines are alike, so either may be the one that is kept.
        engine = next(worker for worker in self._front.children() if worker.pid not in named.values())
        kept = {
            name.removesuffix("_kept"): pid for name, pid in sorted(named.items()) if name.endswith("_kept")
        }
        self._kept = {name: psutil.Process(pid) for name, pid in kept.items()} | {"engine": engine}

    @property
    def seconds_since_kill(self) -> float:
        return time.monotonic() - self._killed_at_s

    @property
    def log(self) -> str:
        return self._log_file.read_text(errors="replace")

    async def kill_workers(self, seconds: float) -> None:
        """The oldest goes, so that they take turns. The clock stands still between calls."""
        while self._until_kill_s < seconds:
            await asyncio.sleep(self._until_kill_s)
            seconds, self._until_kill_s = seconds - self._until_kill_s, KILL_EVERY_S
            others = [worker for worker in self._front.children() if worker not in self._kept.values()]
            self._killed_at_s, self.kills = time.monotonic(), self.kills + 1
            min(others, key=psutil.Process.create_time).kill()
        self._until_kill_s -= seconds

    def snapshot(self) -> Snapshot:
        """Of the server at rest, or as it is if it will not come to rest."""
        time.sleep(1)  # for a last kill to be noticed
        self._await_health()
        deadline_s = time.monotonic() + _SETTLE_S
        while True:
            time.sleep(1)  # for closed connections to be noticed
            totals = self._read_metrics()
            open_requests = totals["handrail_requests_running"] + totals["handrail_requests_waiting"]
            if (
                not (open_requests or totals["handrail_kv_cache_blocks_used"])
                or time.monotonic() > deadline_s
            ):
                break
        processes = {"front": self._front, **self._kept}
        return Snapshot(
            {
                name: Holdings(private_bytes([one]), one.num_fds())
                for name, one in processes.items()
                if one.is_running()
            },
            workers=len(self._front.children()),
            open_requests=open_requests,
            kv_blocks_used=totals["handrail_kv_cache_blocks_used"],
            restarts=totals["handrail_worker_restarts_total"],
        )

    def _read_metrics(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        for family in text_string_to_metric_families(self._get("/metrics").text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + int(sample.value)
        return totals

    def _get(self, path: str) -> httpx.Response:
        """Its connection closes with the answer, so as not to count among the descriptors."""
        return httpx.get(self.url + path, headers={"connection": "close"}, timeout=60, trust_env=False)

    def _await_health(self) -> None:
        deadline_s = time.monotonic() + _START_S
        while (health := self._get("/health")).status_code != 200:
            if time.monotonic() > deadline_s:
                sys.exit(f"The server did not recover: {health.text}")
            time.sleep(0.2)


def await_log(process: "subprocess.Popen[bytes]", log_file: Path, pattern: str) -> str:
    deadline_s = time.monotonic() + _START_S
    while not (match := re.search(pattern, log := log_file.read_text(errors="replace"))):
        if process.poll() is not None or time.monotonic() > deadline_s:
            sys.exit(f"The server did not start:\n{log}")
        time.sleep(0.1)
    return match[1]


@contextmanager
def serve(folder: Path) -> Iterator[Server]:
    with launch([*write_models(folder), *_FLAGS], folder / "log") as process:
        yield Server(process, folder)


@contextmanager
def launch(arguments: list[str], log_file: Path) -> Iterator["subprocess.Popen[bytes]"]:
    command = [str(Path(sys.executable).with_name("handrail")), "serve", *arguments]
    with log_file.open("ab") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield process
        finally:
            process.terminate()
