"""Sends the requests: each client sends its next one as soon as its last has ended."""

import asyncio
import math
from collections.abc import Iterator
from itertools import count
from time import perf_counter, process_time

from handrail.bench.options import LoadProfile
from handrail.bench.statistics import BenchReport, SampleStats
from handrail.bench.targets import BenchTarget, Client, RequestError, RequestSample
from handrail.core.errors import HandrailError


async def apply_load(target: BenchTarget, load: LoadProfile) -> BenchReport:
    """If it is cancelled, as by Ctrl-C, it drops the open requests and reports on the others."""
    clients = [target.new_client() for _ in range(load.clients)]
    try:
        return await _LoadRun(target, load).measure(clients)
    finally:
        await asyncio.gather(*(client.aclose() for client in clients))


class _LoadRun:
    def __init__(self, target: BenchTarget, load: LoadProfile) -> None:
        self._request = target.request
        self._load = load
        self._stats = SampleStats()
        self._last_end_s = 0.0

    async def measure(self, clients: list[Client]) -> BenchReport:
        try:
            await self._warm_up(clients)
        except asyncio.CancelledError:
            return self._stats.report(0, client_cpu=0, interrupted=True)
        first, requests = len(clients), self._load.requests
        numbers = count(first) if requests is None else iter(range(first, first + requests))
        start_s, start_cpu_s, interrupted = perf_counter(), process_time(), False
        self._last_end_s, deadline_s = start_s, start_s + (self._load.seconds or math.inf)
        try:
            async with asyncio.TaskGroup() as tasks:
                for client in clients:
                    tasks.create_task(self._keep_busy(client, numbers, deadline_s))
        except asyncio.CancelledError:
            interrupted = True
        client_cpu = (process_time() - start_cpu_s) / (perf_counter() - start_s)
        return self._stats.report(self._last_end_s - start_s, client_cpu=client_cpu, interrupted=interrupted)

    async def _warm_up(self, clients: list[Client]) -> None:
        """One request on each connection. Its times are dropped, but a failure is still a failure."""
        outcomes = await asyncio.gather(*map(self._send, clients, count()))
        errors = [outcome for outcome in outcomes if isinstance(outcome, RequestError)]
        if len(errors) == len(clients):
            raise HandrailError(f"The first request failed, so nothing was measured ({errors[0]}).")
        for error in errors:
            self._stats.fail(RequestError(f"{error.cause}, in warm-up", error.detail))

    async def _keep_busy(self, client: Client, numbers: Iterator[int], deadline_s: float) -> None:
        for number in numbers:
            outcome = await self._send(client, number)
            self._last_end_s = perf_counter()
            if isinstance(outcome, RequestSample):
                self._stats.add(outcome)
            else:
                self._stats.fail(outcome)
                await asyncio.sleep(0)  # a connection can fail without waiting, which would starve the rest
            if self._last_end_s >= deadline_s:
                return

    async def _send(self, client: Client, number: int) -> RequestSample | RequestError:
        try:
            async with asyncio.timeout(self._load.timeout_s):
                return await client.send(self._request(number))
        except TimeoutError:
            return RequestError("timed out", f"no whole answer in {self._load.timeout_s:g} s")
        except RequestError as error:
            return error
