"""The memory of all of a server's models: it is measured here, and held to the budget if there is one."""

import asyncio
import contextvars
import time
from collections.abc import Sequence
from statistics import mean
from typing import Protocol

from handrail.core.errors import ErrorCode, HandrailError
from handrail.supervisor.budget import LOADED, LOADING, MemoryBudget, Resident
from handrail.supervisor.footprint import Footprint
from handrail.system.process_groups import group_memory
from handrail.targets.memory_estimates import MemoryEstimate

POLL_S = 0.05  # while a model waits for another to finish its work
_BUDGETED_INTERVAL_S = 0.5
_LOADING_INTERVAL_S = 0.1
_UNBUDGETED_INTERVAL_S = 5.0
_REST_FACTOR = 30  # large models take long to measure, and it is to cost a small part of one core


class MeasuredWorker(Protocol):
    @property
    def group_id(self) -> int | None:
        """Of its processes; None once they have gone."""

    def poll_gpu_bytes(self) -> int:
        """What it last reported. It is asked again for the next time."""


class MeasuredResident(Resident, Protocol):
    footprint: Footprint

    @property
    def workers(self) -> Sequence[MeasuredWorker]: ...

    def estimate(self) -> MemoryEstimate:
        """Reads files."""


class MemoryPool:
    def __init__(self, budget_bytes: int | None = None) -> None:
        self.is_starting = True  # then models may stay idle; afterwards, a new one must show that it loads
        self._budget = MemoryBudget(budget_bytes) if budget_bytes else None
        self._residents: list[MeasuredResident] = []
        self._reading = asyncio.Lock()  # first come, first served, which keeps the order of the settings
        self._sampler: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_budget(self) -> bool:
        return self._budget is not None

    async def join(self, resident: MeasuredResident) -> None:
        """HandrailError: its files show that it can never fit."""
        self._residents.append(resident)
        self._sampler = self._sampler or asyncio.create_task(self._sample(), context=contextvars.Context())
        if self._budget:
            async with self._reading:
                resident.footprint.estimate = await asyncio.to_thread(resident.estimate)
            self.check_size(resident)

    async def leave(self, resident: MeasuredResident) -> None:
        """Its workers have gone."""
        if resident in self._residents:
            self._residents.remove(resident)
            self.rebalance()
        if not self._residents and (sampler := self._sampler):
            self._sampler = None
            sampler.cancel()
            await asyncio.wait([sampler])

    def check_size(self, resident: MeasuredResident) -> None:
        if self._budget and (least_bytes := resident.footprint.least_bytes) > self._budget.max_bytes:
            raise HandrailError(
                f"'{resident.name}' needs at least {_in_words(least_bytes)}, and all the models together may "
                f"have {_in_words(self._budget.max_bytes)} (--memory-budget).",
                ErrorCode.UNAVAILABLE,
            )

    def lack_of_room(self, resident: MeasuredResident, waited_s: float) -> HandrailError:
        """The others are not named, as a client may have no right to know of them."""
        return HandrailError(
            f"'{resident.name}' found no room in --memory-budget within {waited_s:g} s (--timeout), as other "
            "models did not finish their requests or sequences.",
            ErrorCode.UNAVAILABLE,
        )

    def request_room(self, resident: MeasuredResident) -> None:
        """It is admitted or turned away, now or later."""
        if self._budget:
            self.rebalance()
        else:
            resident.admit()

    def guess_bytes(self, resident: MeasuredResident) -> int:
        """For one that has never loaded. Code is taken to be like its former version, or like other code."""
        estimate = resident.footprint.estimate or MemoryEstimate()
        if estimate.least_bytes:
            return estimate.likely_bytes
        known = [one for one in self._residents if one.footprint.loaded_bytes]
        alike = [one for one in known if one.name == resident.name] or [
            one for one in known if one.footprint.estimate == MemoryEstimate()
        ]
        return max(estimate.likely_bytes, int(mean(one.size_bytes for one in alike)) if alike else 0)

    def rebalance(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._budget and self._budget.rebalance(self._residents, time.monotonic()):
            self._timer = asyncio.get_running_loop().call_later(POLL_S, self.rebalance)

    async def measure(self, residents: Sequence[MeasuredResident]) -> float:
        """Returns the seconds of processor time that it took."""
        async with self._reading:
            workers = {one: {w.group_id: w for w in one.workers if w.group_id} for one in residents}
            group_ids = [group_id for own in workers.values() for group_id in own]
            sizes, cost_s = await asyncio.to_thread(_timed_group_memory, group_ids)
        for resident, own in workers.items():
            if any(worker.group_id for worker in own.values()):
                resident.footprint.record(sum(sizes[id_] + one.poll_gpu_bytes() for id_, one in own.items()))
        return cost_s

    async def _sample(self) -> None:
        while True:
            holders = [one for one in self._residents if one.stage in (LOADING, LOADED)]
            cost_s = await self.measure(holders) if holders else 0
            self.rebalance()
            await asyncio.sleep(max(self._interval_s, _REST_FACTOR * cost_s))

    @property
    def _interval_s(self) -> float:
        if not self._budget:
            return _UNBUDGETED_INTERVAL_S
        is_loading = any(one.stage is LOADING for one in self._residents)
        return _LOADING_INTERVAL_S if is_loading else _BUDGETED_INTERVAL_S


def _timed_group_memory(group_ids: list[int]) -> tuple[dict[int, int], float]:
    began_s = time.thread_time()
    return group_memory(group_ids), time.thread_time() - began_s


def _in_words(count: int) -> str:
    if count >= 2**30:
        return f"{count / 2**30:.2f} GiB"
    return f"{count >> 20} MiB" if count >= 2**20 else f"{count >> 10} KiB"
