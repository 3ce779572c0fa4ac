"""python -m benchmarks.soak.turns [--minutes 10]: six models in a budget for three, while they are replaced.

Exits with 1 if a request is lost or answered by the wrong model or version, or if the budget does not hold.
"""

import argparse
import asyncio
import random
import secrets
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil  # type: ignore[import-untyped]
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import describe_processor
from benchmarks.soak.requests import read_answer
from benchmarks.soak.server import await_log, launch
from benchmarks.soak.turn_models import NAMES, TurnModels, write_turn_models

CLIENTS = 2  # for each model
PATIENCE_S = 180.0
# Of the size of the engine's worker alone. The three that import torch share some of it.
BALLAST_SHARE, BUDGET_SHARE = 0.85, 3.0
MAX_EXCESS = 1.1  # a model that grows, or loads for the first time, is noticed only at the next measurement
_PAUSE_S = 0.1  # between a client's requests
_REPLACE_EVERY_S = 2.0
_WATCH_INTERVAL_S = 0.25


@dataclass(slots=True)
class TurnFindings:
    budget_bytes: int
    answers: Counter[str] = field(default_factory=Counter)  # the right ones, by model
    loads: Counter[str] = field(default_factory=Counter)
    replacements: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    worker_counts: Counter[int] = field(default_factory=Counter)  # how often each was seen
    peak_bytes: int = 0
    longest_wait_s: float = 0.0

    def judge(self, name: str, text: str, error: str | None, right: list[str]) -> None:
        """`right` has the answer of each version that had the name at some time during the request."""
        if error is not None:
            self.faults[f"'{name}' failed: {error[:200]}"] += 1
        elif text in right:
            self.answers[name] += 1
        else:
            self.faults[f"'{name}' answered {text!r}, and not {right[-1]!r}"] += 1

    def failures(self) -> Iterator[str]:
        yield from (f"{count} x {fault}" for fault, count in self.faults.items())
        yield from (f"'{name}' answered nothing" for name in NAMES if not self.answers[name])
        yield from (f"'{name}' never came back" for name in NAMES if self.loads[name] < 2)
        if not self.replacements:
            yield "no model was replaced"
        if self.peak_bytes > MAX_EXCESS * self.budget_bytes:
            yield "the workers exceeded the budget"

    def lines(self) -> Iterator[str]:
        for name in NAMES:
            counts = f"{self.loads[name]:3} loads, {self.replacements[name]} of them replacements"
            yield f"{name:10} {self.answers[name]:6,} right answers, {counts}"
        shares = (
            f"{key}: {count / self.worker_counts.total():.0%}"
            for key, count in sorted(self.worker_counts.items())
        )
        yield f"Workers at once, by share of the time: {', '.join(shares)}"
        yield f"Their memory peaked at {self.peak_bytes >> 20} of the budget's {self.budget_bytes >> 20} MiB."
        yield f"The longest request took {self.longest_wait_s:.1f} s."


class TurnSoak:
    def __init__(self, models: TurnModels, findings: TurnFindings, http: httpx.AsyncClient) -> None:
        self._models = models
        self._findings = findings
        self._http = http
        # How many replacements of each model have been asked for, and how many confirmed.
        self._asked: Counter[str] = Counter()
        self._confirmed = findings.replacements

    async def run(self, front: psutil.Process, seconds: float) -> None:
        end_s, watch = time.monotonic() + seconds, asyncio.create_task(self._watch(front))
        clients = (self._ask(name, random.Random(seed), end_s) for seed, name in enumerate(NAMES * CLIENTS))
        await asyncio.gather(self._replace(NAMES[::2], end_s), self._replace(NAMES[:0:-2], end_s), *clients)
        watch.cancel()

    async def _ask(self, name: str, chance: random.Random, end_s: float) -> None:
        findings = self._findings
        while (began_s := time.monotonic()) < end_s:
            (request, by_version), oldest = self._models.choose_request(name, chance), self._confirmed[name]
            try:
                text, error = read_answer(
                    request, (await self._http.post(request.path, json=request.document)).text
                )
            except (httpx.TransportError, ValueError, LookupError, TypeError) as fault:
                text, error = "", repr(fault)
            findings.longest_wait_s = max(findings.longest_wait_s, time.monotonic() - began_s)
            current = [by_version[count % 2] for count in range(oldest, self._asked[name] + 1)]
            findings.judge(name, text, error, current)
            await asyncio.sleep(2 * _PAUSE_S * chance.random())

    async def _replace(self, names: tuple[str, ...], end_s: float) -> None:
        while time.monotonic() + _REPLACE_EVERY_S < end_s:
            await asyncio.sleep(_REPLACE_EVERY_S)
            name = min(names, key=self._asked.__getitem__)
            self._asked[name] += 1
            target = self._models.target(name, self._asked[name] % 2)
            reply = await self._http.put(f"/admin/models/{name}", json={"target": target})
            if reply.status_code != 200:
                self._findings.faults[f"{name} was not replaced: {reply.text[:200]}"] += 1
                return
            self._confirmed[name] += 1

    async def _watch(self, front: psutil.Process) -> None:
        """From outside, so as not to take the server's word for it."""
        while True:
            with suppress(psutil.Error):  # a worker has just ended
                sizes = await asyncio.to_thread(
                    lambda: [one.memory_full_info().pss for one in front.children()]
                )
                self._findings.peak_bytes = max(self._findings.peak_bytes, sum(sizes))
                self._findings.worker_counts[len(sizes)] += 1
            await asyncio.sleep(_WATCH_INTERVAL_S)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak.turns")
    parser.add_argument("--minutes", type=float, default=10, help="of load (default: 10)")
    if not 0 < (minutes := parser.parse_args().minutes) <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")
    print(f"{describe_processor()}; {minutes:g} minutes, {CLIENTS * len(NAMES)} clients", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        findings = _soak(write_turn_models(Path(folder)), 60 * minutes)
    failures = [f"FAILED: {failure}" for failure in findings.failures()]
    print(*findings.lines(), *(failures or ["Passed."]), sep="\n")
    return 1 if failures else 0


def _soak(models: TurnModels, seconds: float) -> TurnFindings:
    size_bytes, key = _measure_engine(models), secrets.token_hex()
    findings = TurnFindings(int(BUDGET_SHARE * size_bytes))
    settings, log_file = models.folder / "settings.toml", models.folder / "log"
    settings.write_text(f'[[keys]]\nname = "soak"\nsecret = "{key}"\nadmin = true\n')
    targets = [str(settings), *(models.target(name, 0) for name in NAMES), str(models.folder / "chain")]
    flags = [
        f"--memory-budget={findings.budget_bytes >> 10}KiB",
        f"--env=BALLAST={int(BALLAST_SHARE * size_bytes)}",
        "--weights=exact",  # as transformers, which gave the right answers, computes
    ]

    async def load(url: str, front: psutil.Process) -> None:
        headers = {"Authorization": f"Bearer {key}"}
        async with httpx.AsyncClient(
            base_url=url, headers=headers, timeout=PATIENCE_S, trust_env=False
        ) as http:
            await TurnSoak(models, findings, http).run(front, seconds)

    with launch([*targets, *flags, "--lazy", "--allow-model-changes", "--port=0"], log_file) as process:
        asyncio.run(load(await_log(process, log_file, r"Ready at (\S+)\. "), psutil.Process(process.pid)))
    log = log_file.read_text(errors="replace")
    findings.loads.update(
        {name: log.count(f"Loaded '{name}'") + findings.replacements[name] for name in NAMES}
    )
    if "Traceback" in log:
        print(log[log.index("Traceback") :][:4000])
        findings.faults["a traceback in the server's log"] = log.count("Traceback")
    return findings


def _measure_engine(models: TurnModels) -> int:
    """Nearly all of it is torch, whose size depends on its build."""
    with launch([models.target("engine", 0), "--port=0"], log_file := models.folder / "sizing") as process:
        page = httpx.get(
            await_log(process, log_file, r"Ready at (\S+)\. ") + "/metrics", trust_env=False
        ).text
    families = {family.name: family for family in text_string_to_metric_families(page)}
    return int(families["handrail_model_memory_bytes"].samples[0].value)


if __name__ == "__main__":
    sys.exit(main())
