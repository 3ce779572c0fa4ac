"""Adds, replaces and removes the models of a running server: for clients, for edited code and for settings.

A new version is a new model. It loads beside the old one and takes its name in one step, and the old one
then finishes the requests that it has. `ModelLifecycle` does that, as it does for Triton's own loads.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from handrail.app.changes import ChangeQueue
from handrail.app.planning import check_adapter_names
from handrail.app.separation import separated
from handrail.app.targets import ResolvedTarget
from handrail.app.triton_targets import TritonTargets
from handrail.core.access import current_caller
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import Catalog, ModelState
from handrail.core.specs import EngineSpec
from handrail.logs.lines import announce
from handrail.repository.load_jobs import LoadJob
from handrail.repository.repository import ModelRepository
from handrail.supervisor.adapters import AdaptedModel
from handrail.supervisor.reloading import CodeWatcher, check_syntax
from handrail.targets.plan import ModelPlan

logger = logging.getLogger("handrail")

_T = TypeVar("_T")
_FollowUp = asyncio.Task[None] | None  # what is left to do once the new version answers


class ModelChanger:
    """Every outcome is logged."""

    def __init__(
        self,
        resolved: list[ResolvedTarget],
        catalog: Catalog,
        repository: ModelRepository,
        triton: TritonTargets,
    ) -> None:
        self.queue = ChangeQueue()
        self.watcher = CodeWatcher(self._reload)
        self._catalog = catalog
        self._repository = repository
        self._lifecycle = repository.lifecycle
        self._triton = triton
        self._hosted = {one.found.info.name: one for one in resolved if isinstance(one.found, ModelPlan)}

    def serves(self, name: str) -> bool:
        return bool((entry := self._lifecycle.entries.get(name)) and entry.served)

    async def put(self, name: str, find: Callable[[], Awaitable[ResolvedTarget]], *, is_forced: bool) -> bool:
        """Returns whether the name is new. Unless it is forced, workers whose settings are the same stay."""
        by_key = _by_key()

        async def change() -> tuple[bool, _FollowUp]:
            resolved, is_new = await find(), not self.serves(name)
            self._check_names(name, resolved.adapters)
            put = self._put_hosted if isinstance(resolved.found, ModelPlan) else self._put_triton
            follow_up = await put(name, resolved, is_forced)
            self._lifecycle.entry(name).is_requested = True
            announce(f"{'Added' if is_new else 'Replaced' if follow_up else 'Updated'} {name}{by_key}.")
            return is_new, follow_up

        try:
            is_new, follow_up = await self._run(name, change)
        except HandrailError as error:
            if not is_forced:  # no client is told; and the cause may name any of the server's folders
                self._note_failure(name, error, "Its new settings failed; the server's log has the cause.")
            raise
        if follow_up:
            await asyncio.wait([follow_up])
        return is_new

    async def remove(self, name: str) -> None:
        by_key = _by_key()

        async def change() -> None:
            self._hosted.pop(name, None)
            self._triton.move(name, TritonTargets([]))
            # Shielded, as a later change must not find it half removed.
            unload = self._lifecycle.unload(self._lifecycle.entry(name), with_members=True)
            await asyncio.shield(self._lifecycle.spawn(unload))
            announce(f"Removed {name}{by_key}.")

        await self._run(name, change)

    async def _reload(self, name: str, folder: Path, edited: set[Path]) -> None:
        async def change() -> None:
            await self._repository.wait_for_load(name)
            async with (entry := self._lifecycle.entry(name)).lock:
                if not (entry.job and self._folder_of(name) == folder):
                    return
                if entry.served and all(model.state is ModelState.IDLE for model in entry.models):
                    return  # its next load reads the new code
                if entry.job.settings.code.python is None:  # another Python may have other syntax
                    await asyncio.to_thread(check_syntax, edited)
                await self._load(entry.job, is_forced=True)
            announce(f"Reloaded {name}.")

        try:
            await self._run(name, change, overtakes=False)
        except HandrailError as error:  # the next edit may mend it
            self._note_failure(name, error, error.message)

    def _note_failure(self, name: str, error: HandrailError, reason: str) -> None:
        if error.code is not ErrorCode.CANCELLED and (entry := self._lifecycle.entries.get(name)):
            entry.fail_reload(reason)

    async def _run(self, name: str, change: Callable[[], Awaitable[_T]], *, overtakes: bool = True) -> _T:
        async def logged() -> _T:
            try:
                result = await change()
            except HandrailError as error:
                outcome = (
                    "The old version of '%s' goes on serving." if self.serves(name) else "'%s' is not served."
                )
                logger.error("%s %s", error, outcome % name)
                raise HandrailError(error.message) from error  # the same change would fail again
            else:
                if entry := self._lifecycle.entries.get(name):
                    entry.reload_failure = None
                return result
            finally:
                self.watcher.forget(name, but=self._folder_of(name))

        return await self.queue.run(name, logged, overtakes=overtakes)

    async def _put_hosted(self, name: str, resolved: ResolvedTarget, is_forced: bool) -> _FollowUp:
        plan, former = resolved.found, self._hosted.get(name)
        assert isinstance(plan, ModelPlan)
        # A client's table says nothing of the server's --lora, and a settings file does.
        dropped = () if not former else former.target.adapters if is_forced else former.adapters
        async with AsyncExitStack() as held:
            await held.enter_async_context((entry := self._lifecycle.entry(name)).lock)
            old = next((one.listed for one in entry.served.values()), None)
            if former and entry.is_hosted and not is_forced and former.has_same_workers(resolved):
                if isinstance(old, AdaptedModel):
                    await old.change_adapters(resolved.adapters, dropped)
                self._hosted[name] = resolved
                return None
            if isinstance(old, AdaptedModel):
                await held.enter_async_context(old.changing)
                plan = _with_adapters_of(old, plan, but=dropped)
            follow_up = await self._load(LoadJob(name, (plan,), settings=resolved.target.settings), is_forced)
            if isinstance(old, AdaptedModel) and isinstance(new := self._catalog.find(name), AdaptedModel):
                old.successor = new
        self._hosted[name] = resolved
        self._triton.move(name, TritonTargets([]))
        return follow_up

    async def _put_triton(self, name: str, resolved: ResolvedTarget, is_forced: bool) -> _FollowUp:
        own = TritonTargets([resolved])
        jobs, loaded = await self._repository.plan_apart(name, own.planner), []
        try:
            for job in jobs:
                async with self._lifecycle.entry(job.name).lock:
                    follow_up = await self._load(job, is_forced)
                loaded.append(job.name)
        except BaseException:
            for member in reversed(loaded):
                self._lifecycle.spawn(self._lifecycle.unload(self._lifecycle.entry(member)))
            raise
        self._hosted.pop(name, None)
        for job in jobs:
            self._triton.move(job.name, own)
        return follow_up

    async def _load(self, job: LoadJob, is_forced: bool) -> asyncio.Task[None]:
        older = [model for model in self._repository.loader.running if model.info.name == job.name]
        async with separated(job, older, self._catalog):
            return await self._lifecycle.put(job, is_forced=is_forced)

    def _folder_of(self, name: str) -> Path | None:
        entry = self._lifecycle.entries.get(name)
        return entry.job.plans[0].code_folder if entry and entry.job and entry.job.plans else None

    def _check_names(self, name: str, adapters: Collection[str]) -> None:
        others = [model.info for model in self._catalog if model.info.name != name]
        owners = {adapter: info.name for info in others for adapter in info.adapters}
        if name in owners:
            raise HandrailError(f"'{name}' is an adapter of '{owners[name]}'.")
        check_adapter_names(adapters, [*owners, *(info.name for info in others)])


def _by_key() -> str:
    return f", for the key '{name}'" if (name := current_caller.get().name) else ""


def _with_adapters_of(old: AdaptedModel, plan: ModelPlan, but: Collection[str]) -> ModelPlan:
    """An adapter belongs to the weights that it was trained on, so it follows only the same folder."""
    spec = plan.spec
    named = spec.adapters if isinstance(spec, EngineSpec) else {}
    others = {name: folder for name, folder in old.spec.adapters.items() if name not in {*but, *named}}
    if isinstance(spec, EngineSpec) and spec.folder == old.spec.folder:
        return replace(plan, spec=replace(spec, adapters=others | named, optional_adapters=tuple(others)))
    if others:
        message = "The new version of '%s' has other weights, so it will not have the adapters: %s."
        logger.warning(message, plan.info.name, ", ".join(others))
    return plan
