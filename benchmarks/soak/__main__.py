"""python -m benchmarks.soak [--minutes 10]. Exits with 1 on a failure or a leak."""

import argparse
import asyncio
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import httpx

from benchmarks.harness import describe_processor
from benchmarks.soak.clients import Client
from benchmarks.soak.requests import HttpRequest, generations, make_prompts, read_answer
from benchmarks.soak.server import Server, serve
from benchmarks.soak.verdict import Findings, Outcomes

CLIENTS = 16
PROMPTS = 200
_WARM_UP_SHARE = 0.2  # of the time; the early figures are taken after it


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("--minutes", type=float, default=10, help="of load (default: 10)")
    if not 0 < (minutes := parser.parse_args().minutes) <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")
    print(f"{describe_processor()}; {minutes:g} minutes, {CLIENTS} clients", flush=True)
    with tempfile.TemporaryDirectory() as folder, serve(Path(folder)) as server:
        findings = asyncio.run(_soak(server, 60 * minutes))
        if findings.tracebacks:
            print(server.log[server.log.index("Traceback") :][:4000])
    failures = [f"FAILED: {failure}" for failure in findings.failures()]
    print(*findings.lines(), *(failures or ["Passed."]), sep="\n")
    return 1 if failures else 0


async def _soak(server: Server, seconds: float) -> Findings:
    outcomes, snapshots = Outcomes(), []
    continuations = _learn_continuations(server)
    clients = [Client(server, outcomes, random.Random(seed)) for seed in range(1, CLIENTS + 1)]
    for share in (_WARM_UP_SHARE, 1 - _WARM_UP_SHARE):
        loads = (client.run(continuations, share * seconds) for client in clients)
        await asyncio.gather(server.kill_workers(share * seconds), *loads)
        snapshots.append(await asyncio.to_thread(server.snapshot))
    early, late = snapshots
    return Findings(outcomes, early, late, server.kills, server.log.count("Traceback"))


def _learn_continuations(server: Server) -> dict[str, str]:
    """What the engine writes for each prompt alone. One that two prompts share would hide a mix-up."""
    texts = {}
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
        for prompt in make_prompts(random.Random(0), PROMPTS):
            request = generations("engine_kept", prompt, "")[0]
            assert isinstance(request, HttpRequest)
            texts[prompt], error = read_answer(request, http.post(request.path, json=request.document).text)
            if error:
                sys.exit(f"The engine fails at rest: {error}")
    uses = Counter(texts.values())
    if len(uses) < PROMPTS // 2:
        sys.exit("The engine writes the same for too many prompts.")
    return {prompt: text for prompt, text in texts.items() if uses[text] == 1}


if __name__ == "__main__":
    sys.exit(main())
