"""Which Triton models are served, and how that changes. Control decides when; this does it.

A change of what is served never waits halfway: the new versions take over, and the old ones retire, in one
step. Loads and retirements are tasks of the roster's, so they outlive a client that hangs up.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any, TypeVar

from handrail.core.errors import HandrailError, internal_error
from handrail.core.model import Model
from handrail.supervisor.instance import SHUTTING_DOWN
from handrail.supervisor.model import run_together
from handrail.targets.plan import ModelPlan
from handrail.triton.entries import UNLOADED, Entry, Version
from handrail.triton.loader import Loader, is_busy
from handrail.triton.orders import Order
from handrail.triton.pending import PendingModel

logger = logging.getLogger("handrail")

_T = TypeVar("_T")
Outcome = asyncio.Task[str | None]  # of a load: why it failed
Retirement = asyncio.Task[None]


class Roster:
    """`publish` is called with each entry whose served, pending or lingering models have changed.

    The reasons that entries and pending models keep are for clients, and go through `hide`. Outcomes do not.
    """

    def __init__(
        self,
        loader: Loader,
        publish: Callable[[Entry], None],
        find: Callable[[str, int], Model],
        hide: Callable[[str], str],
    ) -> None:
        self.entries: dict[str, Entry] = {}
        self._loader = loader
        self._publish = publish
        self._find = find
        self._hide = hide
        self._tasks: set[asyncio.Task[Any]] = set()

    def entry(self, name: str) -> Entry:
        return self.entries.setdefault(name, Entry(name))

    def expect(self, orders: Iterable[Order]) -> None:
        """Where no version serves, let requests wait for the load."""
        for order in orders:
            entry = self.entry(order.name)
            if not (entry.served or entry.pending):
                entry.pending = [
                    PendingModel(
                        plan.info,
                        self._find,
                        has_final_config=not self._loader.needs_completion(plan),
                        max_waiting=self._loader.max_waiting(plan),
                    )
                    for plan in order.plans
                ]
                self._publish(entry)

    def load(self, orders: list[Order]) -> dict[str, Outcome]:
        """Members must come before their ensembles. Other ensembles that use these models follow them."""
        self.expect(orders)
        outcomes: dict[str, Outcome] = {}
        for order in orders:
            members = [outcomes[name] for name in order.members if name in outcomes]
            outcomes[order.name] = self.spawn(self._load(order, members, round_names=outcomes.keys()))
        return outcomes

    async def unload(self, entry: Entry, *, with_members: bool = False) -> None:
        """Returns when the model has gone, or at once if it is busy: the caller may be that very work."""
        async with entry.lock:
            members, entry.order, entry.is_requested = entry.members, None, False
            retirements = self._withdraw(entry, UNLOADED)
            while with_members and (member := self._orphan_among(members)):
                members, member.order = members + member.members, None
                retirements += self._withdraw(member, UNLOADED, after=retirements)
        await self._await_if_idle(retirements)

    def spawn(self, job: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._dismiss_pending()
        await self._loader.stop()

    def kill(self) -> None:
        self._dismiss_pending()
        self._loader.kill()

    async def _load(self, order: Order, members: list[Outcome], round_names: Collection[str]) -> str | None:
        entry = self.entry(order.name)
        causes = [failure for outcome in members if (failure := await asyncio.shield(outcome))]
        async with entry.lock:
            try:
                if order.fault or causes:
                    raise HandrailError(
                        order.fault or f"'{order.name}' needs a model that failed: {causes[0]}"
                    )
                retirements = await self._replace(entry, order)
            except HandrailError as error:
                entry.fail(order, reason := self._hide(error.message))
                self._settle(entry, reason)
                return error.message
            self._settle(entry)
        await self._recheck_users(entry, but=round_names)
        await self._await_if_idle(retirements)
        return None

    async def _replace(self, entry: Entry, order: Order) -> list[Retirement]:
        entry.loading = {plan.info.version for plan in order.plans}
        try:
            versions = await self._load_versions(entry, order)
        except HandrailError:
            raise
        except Exception as error:
            logger.exception("'%s' could not be loaded.", entry.name)
            raise internal_error() from error
        finally:
            entry.loading = set()
        entry.order = order
        displaced = entry.serve(versions)
        self._publish(entry)
        return self._retire(entry, displaced)

    async def _load_versions(self, entry: Entry, order: Order) -> dict[int, Version]:
        """All of them or none."""
        versions: dict[int, Version] = {}

        async def load(plan: ModelPlan) -> None:
            number = plan.info.version
            versions[number] = await self._loader.load(plan, order.files, entry.served.get(number))

        try:
            await run_together(map(load, order.plans))
        except Exception:
            unused = [new.model for number, new in versions.items() if entry.served.get(number) is not new]
            await run_together(self._loader.retire(model) for model in unused)
            raise
        return versions

    async def _recheck_users(self, member: Entry, but: Collection[str]) -> None:
        """Hold the ensembles against the member as it now is. One that no longer fits stops serving."""
        for user in self._users_of(member):
            if user.name in but:
                continue
            async with user.lock:
                if not ((order := user.order) and self._has_members(user)):
                    continue
                try:
                    await self._replace(user, order)
                except HandrailError as error:
                    logger.error(error.message)
                    self._withdraw(user, reason := self._hide(error.message))
                    user.fail(order, reason)
                    self._publish(user)
                    continue
            await self._recheck_users(user, but={*but, member.name})

    def _has_members(self, ensemble: Entry) -> bool:
        """One that has lost a member comes back when the last of them does."""
        return all(self.entries[name].served for name in ensemble.members if name in self.entries)

    def _users_of(self, member: Entry) -> list[Entry]:
        return [entry for entry in self.entries.values() if member.name in entry.members]

    def _orphan_among(self, names: Iterable[str]) -> Entry | None:
        entries = (self.entries[name] for name in names if name in self.entries)
        unasked = (
            entry for entry in entries if entry.order and not (entry.is_requested or entry.lock.locked())
        )
        return next((entry for entry in unasked if not self._users_of(entry)), None)

    def _withdraw(self, entry: Entry, reason: str, after: Iterable[Retirement] = ()) -> list[Retirement]:
        """The ensembles that use it go first, and their open requests may still reach it."""
        displaced, earlier = entry.serve({}, reason), list(after)
        for user in self._users_of(entry):
            if user.served:
                earlier += self._withdraw(user, f"its member '{entry.name}' is not loaded")
        if earlier and displaced:
            entry.lingering = displaced
        self._publish(entry)
        return earlier + self._retire(entry, displaced, earlier)

    def _retire(
        self, entry: Entry, versions: list[Version], after: Iterable[Retirement] = ()
    ) -> list[Retirement]:
        async def retire(version: Version) -> None:
            for retirement in after:
                await asyncio.shield(retirement)
            entry.lingering = [other for other in entry.lingering if other is not version]
            self._publish(entry)
            await self._loader.retire(version.model)
            entry.retiring.remove(version)

        return [self.spawn(retire(version)) for version in versions]

    async def _await_if_idle(self, retirements: list[Retirement]) -> None:
        retiring = (version.model for entry in self.entries.values() for version in entry.retiring)
        if retirements and not any(map(is_busy, retiring)):
            await asyncio.wait(retirements)

    def _settle(self, entry: Entry, failure: str | None = None) -> None:
        pending, entry.pending = entry.pending, []
        self._publish(entry)
        for model in pending:
            model.settle(failure)

    def _dismiss_pending(self) -> None:
        for entry in self.entries.values():
            self._settle(entry, SHUTTING_DOWN)
