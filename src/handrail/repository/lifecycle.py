"""Which models are served, of any kind, and how that changes. Others decide when; this does it.

A change of what is served never waits halfway: the new versions take over, and the old ones retire, in one
step. Loads and retirements are tasks of their own, so they outlive a client that hangs up.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any, TypeVar

from handrail.core.errors import HandrailError, internal_error
from handrail.repository.entries import UNLOADED, LoadedVersion, RepositoryEntry
from handrail.repository.load_jobs import LoadJob
from handrail.repository.loader import Loader, is_busy
from handrail.supervisor.instance import SHUTTING_DOWN
from handrail.supervisor.model import run_together
from handrail.targets.plan import ModelPlan

logger = logging.getLogger("handrail")

_T = TypeVar("_T")
LoadTask = asyncio.Task[str | None]  # of a load: why it failed
Retirement = asyncio.Task[None]


class ModelLifecycle:
    """`publish` is called with each entry whose served, pending or lingering models have changed.

    The reasons that entries and pending models keep are for clients, and go through `hide`. Tasks' do not.
    """

    def __init__(
        self, loader: Loader, publish: Callable[[RepositoryEntry], None], hide: Callable[[str], str]
    ) -> None:
        self.entries: dict[str, RepositoryEntry] = {}
        self._loader = loader
        self._publish = publish
        self._hide = hide
        self._tasks: set[asyncio.Task[Any]] = set()

    def entry(self, name: str) -> RepositoryEntry:
        return self.entries.setdefault(name, RepositoryEntry(name))

    def expect(self, jobs: Iterable[LoadJob]) -> None:
        """Where no version serves, let requests wait for the load."""
        for job in jobs:
            entry = self.entry(job.name)
            if not (entry.served or entry.pending):
                entry.pending = [self._loader.stand_in(plan, job) for plan in job.plans]
                self._publish(entry)

    def load(self, jobs: list[LoadJob]) -> dict[str, LoadTask]:
        """Members must come before their ensembles. Other ensembles that use these models follow them."""
        self.expect(jobs)
        outcomes: dict[str, LoadTask] = {}
        for job in jobs:
            members = [outcomes[name] for name in job.members if name in outcomes]
            outcomes[job.name] = self.spawn(self._load(job, members, round_names=outcomes.keys()))
        return outcomes

    async def put(self, job: LoadJob, *, is_forced: bool) -> asyncio.Task[None]:
        """Unlike after `load`, nothing waits for it, and a failure is raised and leaves no trace.

        The caller holds the entry's lock. The task ends when ensembles have followed and idle workers gone.
        """
        entry = self.entry(job.name)
        retirements = await self._replace(entry, job, is_forced=is_forced)
        return self.spawn(self._follow(entry, retirements, but=()))

    async def unload(self, entry: RepositoryEntry, *, with_members: bool = False) -> None:
        """Returns when the model has gone, or at once if it is busy: the caller may be that very work."""
        async with entry.lock:
            members, entry.job, entry.is_requested = entry.members, None, False
            retirements = self._withdraw(entry, UNLOADED)
            while with_members and (member := self._orphan_among(members)):
                members, member.job = members + member.members, None
                retirements += self._withdraw(member, UNLOADED, after=retirements)
        await self._await_if_idle(retirements)

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work)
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

    async def _load(self, job: LoadJob, members: list[LoadTask], round_names: Collection[str]) -> str | None:
        entry = self.entry(job.name)
        causes = [failure for outcome in members if (failure := await asyncio.shield(outcome))]
        async with entry.lock:
            try:
                if job.fault or causes:
                    raise HandrailError(job.fault or f"'{job.name}' needs a model that failed: {causes[0]}")
                retirements = await self._replace(entry, job)
            except HandrailError as error:
                entry.fail(job, reason := self._hide(error.message))
                self._settle(entry, reason)
                return error.message
            self._settle(entry)
        await self._follow(entry, retirements, but=round_names)
        return None

    async def _follow(
        self, entry: RepositoryEntry, retirements: list[Retirement], but: Collection[str]
    ) -> None:
        await self._recheck_users(entry, but)
        await self._await_if_idle(retirements)

    async def _replace(
        self, entry: RepositoryEntry, job: LoadJob, *, is_forced: bool = False
    ) -> list[Retirement]:
        entry.loading = {plan.info.version for plan in job.plans}
        try:
            versions = await self._load_versions(job, {} if is_forced else entry.served)
        except HandrailError:
            raise
        except Exception as error:
            logger.exception("'%s' could not be loaded.", entry.name)
            raise internal_error() from error
        finally:
            entry.loading = set()
        entry.job = job
        displaced = entry.serve(versions)
        self._publish(entry)
        return self._retire(entry, displaced)

    async def _load_versions(
        self, job: LoadJob, current: dict[int, LoadedVersion]
    ) -> dict[int, LoadedVersion]:
        """All of them or none. Those of `current` that would not change are kept."""
        versions: dict[int, LoadedVersion] = {}

        async def load(plan: ModelPlan) -> None:
            number = plan.info.version
            versions[number] = await self._loader.load(plan, job, current.get(number))

        try:
            await run_together(map(load, job.plans))
        except BaseException:
            unused = [new for number, new in versions.items() if current.get(number) is not new]
            await run_together(map(self._loader.retire, unused))
            raise
        return versions

    async def _recheck_users(self, member: RepositoryEntry, but: Collection[str]) -> None:
        """Hold the ensembles against the member as it now is. One that no longer fits stops serving."""
        for user in self._users_of(member):
            if user.name in but:
                continue
            async with user.lock:
                if not ((job := user.job) and self._has_members(user)):
                    continue
                try:
                    await self._replace(user, job)
                except HandrailError as error:
                    logger.error(error.message)
                    self._withdraw(user, reason := self._hide(error.message))
                    user.fail(job, reason)
                    self._publish(user)
                    continue
            await self._recheck_users(user, but={*but, member.name})

    def _has_members(self, ensemble: RepositoryEntry) -> bool:
        """One that has lost a member comes back when the last of them does."""
        return all(self.entries[name].served for name in ensemble.members if name in self.entries)

    def _users_of(self, member: RepositoryEntry) -> list[RepositoryEntry]:
        return [entry for entry in self.entries.values() if member.name in entry.members]

    def _orphan_among(self, names: Iterable[str]) -> RepositoryEntry | None:
        entries = (self.entries[name] for name in names if name in self.entries)
        unasked = (
            entry for entry in entries if entry.job and not (entry.is_requested or entry.lock.locked())
        )
        return next((entry for entry in unasked if not self._users_of(entry)), None)

    def _withdraw(
        self, entry: RepositoryEntry, reason: str, after: Iterable[Retirement] = ()
    ) -> list[Retirement]:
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
        self, entry: RepositoryEntry, versions: list[LoadedVersion], after: Iterable[Retirement] = ()
    ) -> list[Retirement]:
        async def retire(version: LoadedVersion) -> None:
            for retirement in after:
                await asyncio.shield(retirement)
            entry.lingering = [other for other in entry.lingering if other is not version]
            self._publish(entry)
            await self._loader.retire(version)
            entry.retiring.remove(version)

        return [self.spawn(retire(version)) for version in versions]

    async def _await_if_idle(self, retirements: list[Retirement]) -> None:
        retiring = (version.model for entry in self.entries.values() for version in entry.retiring)
        if retirements and not any(map(is_busy, retiring)):
            await asyncio.wait(retirements)

    def _settle(self, entry: RepositoryEntry, failure: str | None = None) -> None:
        pending, entry.pending = entry.pending, []
        self._publish(entry)
        for model in pending:
            model.settle(failure)

    def _dismiss_pending(self) -> None:
        for entry in self.entries.values():
            self._settle(entry, SHUTTING_DOWN)
