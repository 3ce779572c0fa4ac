"""`--memory-budget`: which waiting model loads next, and which loaded ones make room for it.

Models load in the order in which they asked, so none waits for ever. One that another model has called goes
first, as its caller holds memory and can finish nothing meanwhile.
"""

import logging
from collections.abc import Sequence
from enum import Enum, auto
from typing import Protocol

logger = logging.getLogger("handrail")

_DRAIN_PATIENCE_S = 1.0  # after this long, a model with shorter requests is drained too
_DEADLOCK_S = 0.5  # far longer than a call takes to pass from one model to another


class ResidencyStage(Enum):
    UNLOADED = auto()
    WAITING = auto()  # for room
    LOADING = auto()
    LOADED = auto()
    UNLOADING = auto()


UNLOADED, WAITING, LOADING, LOADED, UNLOADING = ResidencyStage


class Resident(Protocol):
    """A model, as the budget sees it."""

    name: str
    stage: ResidencyStage
    asked_s: float  # when it began to wait
    used_s: float
    is_draining: bool

    @property
    def size_bytes(self) -> int: ...

    @property
    def is_size_known(self) -> bool: ...

    @property
    def is_growing(self) -> bool:
        """Its load has just begun, or has taken more memory of late."""

    @property
    def is_optional(self) -> bool:
        """Nothing waits for its load, so it takes only room that is free."""

    @property
    def is_called(self) -> bool:
        """Another model waits for its load."""

    @property
    def is_calling(self) -> bool:
        """It waits for another model."""

    @property
    def has_had_turn(self) -> bool:
        """It is loaded, and has served for long enough to be interrupted."""

    @property
    def busy_s(self) -> float | None:
        """For how long it has been on the oldest work that it must finish. None: it has none."""

    def admit(self) -> None: ...

    def turn_away(self) -> None: ...

    def drain(self) -> None:
        """New requests wait, except those from other models."""

    def resume(self) -> None: ...

    def evict(self) -> None: ...


class MemoryBudget:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._drained_for: tuple[Resident, float] | None = None  # the oldest wait
        self._stuck_since_s: float | None = None

    def rebalance(self, residents: Sequence[Resident], now_s: float) -> bool:
        """`residents` are in the order of the settings. Returns whether it must be called again soon."""
        waiter = self._admit_what_fits(residents)
        staying = [one for one in residents if one.stage in (LOADING, LOADED)]
        shortfall = _total(staying) + (self._need(waiter) if waiter else 0) - self.max_bytes
        victims = _choose_victims(staying, waiter, shortfall)
        # A drain lasts until the oldest waiter has loaded, or calls between models could keep it out.
        waiting = [one for one in residents if one.stage is WAITING and not one.is_optional]
        oldest = min(((one, one.asked_s) for one in waiting), key=lambda wait: wait[1], default=None)
        if oldest != self._drained_for or not (waiter or victims):
            for one in staying:
                one.resume()
        self._drained_for = oldest
        if waiter or victims:
            for one in staying:
                if one.has_had_turn and (one in victims or one.is_calling):
                    one.drain()
        self._evict(victims, waiter, residents, now_s)
        return bool(victims) or any(one.stage is WAITING for one in residents)

    def _need(self, waiter: Resident) -> int:
        return min(waiter.size_bytes, self.max_bytes)

    def _admit_what_fits(self, residents: Sequence[Resident]) -> Resident | None:
        """Returns the first that needs room."""
        waiting = (one for one in residents if one.stage is WAITING)
        for waiter in sorted(waiting, key=lambda one: (not one.is_called, one.asked_s)):
            holders = [one for one in residents if one.stage in (LOADING, LOADED, UNLOADING)]
            if not waiter.is_size_known and any(map(_is_being_sized, holders)):
                continue  # two wrong guesses at once would overshoot twice as far
            if _total(holders) + self._need(waiter) <= self.max_bytes:
                waiter.admit()
            elif waiter.is_optional:
                waiter.turn_away()
            else:
                return waiter
        return None

    def _evict(
        self, victims: list[Resident], waiter: Resident | None, residents: Sequence[Resident], now_s: float
    ) -> None:
        finished = [one for one in victims if _is_finished(one)]
        calling = [one for one in victims if one not in finished and one.is_calling]
        if not calling or len(finished) + len(calling) < len(victims):
            self._stuck_since_s = None
        elif self._stuck_since_s is None:
            self._stuck_since_s = now_s
        is_stuck = self._stuck_since_s is not None and now_s - self._stuck_since_s >= _DEADLOCK_S
        if is_stuck or not calling:  # or else a caller may need them again in a moment
            for one in finished:
                one.evict()
        if is_stuck and waiter and not any(one.stage is UNLOADING for one in residents):
            callers = ", ".join(f"'{one.name}'" for one in calling)
            message = (
                "'%s' loads beyond --memory-budget: the rest is held by models that wait for a call (%s)."
            )
            logger.warning(message, waiter.name, callers)
            self._stuck_since_s = None
            waiter.admit()


def _choose_victims(staying: list[Resident], waiter: Resident | None, shortfall: int) -> list[Resident]:
    def reluctance(one: Resident) -> tuple[float, ...]:
        is_replaced = waiter is not None and one.name == waiter.name  # it is to answer until then
        if (busy_s := one.busy_s) is None and one.stage is LOADED:
            return one.is_calling, is_replaced, False, one.used_s
        wait_s = (busy_s or 0) - _DRAIN_PATIENCE_S * one.is_draining
        return one.is_calling, is_replaced, True, not one.has_had_turn, wait_s

    # Of equals, the last in the settings is first.
    ranked = sorted(staying, key=reluctance, reverse=True)[::-1]
    victims: list[Resident] = []
    for one in ranked if waiter else ranked[:-1]:  # a model that outgrows the budget alone may stay
        if _total(victims) < shortfall:
            victims.append(one)
    # Only with all others at rest is a caller seen to be stuck.
    if not any(one.is_calling for one in victims):
        for one in victims[::-1]:
            if _total(victims) - one.size_bytes >= shortfall:
                victims.remove(one)
    return victims


def _is_finished(one: Resident) -> bool:
    return one.has_had_turn and one.busy_s is None


def _is_being_sized(one: Resident) -> bool:
    """A load that hangs, or downloads for minutes, must not keep all the others from theirs."""
    return one.stage is LOADING and one.is_growing and not (one.is_size_known or one.is_calling)


def _total(residents: Sequence[Resident]) -> int:
    return sum(one.size_bytes for one in residents)
