"""`--reload`: makes a running server follow its settings file.

The file is polled by its path, so a save by rename or a changed link is noticed as any other. Only what an
edit changed is touched: a model that a client has replaced stays so until its own table is edited.
"""

import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from handrail.app.control import LocalModelControl
from handrail.app.manager import LocalModelManager
from handrail.app.planning import plan_while_serving
from handrail.app.targets import ResolvedTarget
from handrail.app.triton_targets import TritonTargets
from handrail.core.errors import HandrailError, reportable
from handrail.logs.lines import announce
from handrail.server.keys import Keys, warn_of_unknown_models
from handrail.settings.declarations import SETTINGS, SettingValues
from handrail.settings.options import ControlMode, Settings
from handrail.settings.sources import SettingSources, read_sources
from handrail.targets.plan import ModelPlan

logger = logging.getLogger("handrail")

_POLL_S = 0.25
_QUIET_POLLS = 3  # the first part of a file is often valid by itself, so a save must have come to rest

_Marks = list[tuple[int, ...]]  # for each file, what changes when it is written or replaced


class SettingsFollower:
    def __init__(self, manager: LocalModelManager, control: LocalModelControl, keys: Keys) -> None:
        self._manager = manager
        self._control = control
        self._keys = keys
        self._stated = manager.first_targets  # by the last file whose targets could be found
        self._unsettled: set[str] = set()  # the names whose change has failed, or is under way
        self._secret_files = _secret_files(control.sources)
        self._applying: asyncio.Task[None] | None = None
        self._seen: _Marks = []  # none, as the file may have been edited while its models were found

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            last, quiet_polls = self._seen, 0
            while True:
                await asyncio.sleep(_POLL_S)
                marks = await asyncio.to_thread(self._mark)
                last, quiet_polls = marks, quiet_polls + 1 if marks == last else 0
                if marks != self._seen and quiet_polls >= _QUIET_POLLS:
                    is_first, self._seen = not self._seen, marks
                    await self._read(is_first=is_first)
        finally:
            if self._applying:
                self._applying.cancel()

    def _mark(self) -> _Marks:
        return list(map(_mark_of, (self._control.sources.file.name, *self._secret_files)))

    async def _read(self, *, is_first: bool) -> None:
        old = self._control.sources
        try:
            new = await asyncio.to_thread(read_sources, old.targets, old.given)
            if await asyncio.to_thread(self._mark) != self._seen:
                return  # another save has begun
            if (secret_files := _secret_files(new)) != self._secret_files:
                self._secret_files = secret_files
                self._seen = [self._seen[0], *map(_mark_of, secret_files)]
            if old.file.entries and not (new.file.entries or new.file.keys or new.file.values):
                raise HandrailError(f"{new.file.name} is empty.")
            new.server_settings()  # a file that would not start a server is refused as a whole
            new, fixed = _without_fixed_changes(old, new)
            settings = new.server_settings()
            self._keys.replace(settings.server.access)  # at once: a load must not keep a revoked key alive
        except Exception as error:
            logger.error("%s Nothing has changed.", reportable(error))
            return
        if is_first and new == old and not fixed:
            return
        self._control.sources = new
        if fixed:
            logger.warning("%s: a change of %s takes a restart.", new.file.name, ", ".join(fixed))
        if self._applying:
            self._applying.cancel()
        self._applying = asyncio.create_task(self._apply(settings, new.file.name))

    async def _apply(self, settings: Settings, file_name: str) -> None:
        try:
            resolved = await plan_while_serving(settings)
            stated, members_first = await asyncio.to_thread(_by_name, resolved)
        except Exception as error:
            logger.error("%s The file's keys are in force, and no model has changed.", reportable(error))
            return
        before, self._stated = self._stated, stated
        self._unsettled |= {
            name for name in {*before, *stated} if _differ(before.get(name), stated.get(name))
        }
        self._manager.triton_targets.relocate(resolved)
        due = set(self._unsettled)
        # Removals free names and memory, and ensembles need their members.
        hosted = [name for name, one in stated.items() if isinstance(one.found, ModelPlan)]
        for names in (due - stated.keys(), hosted, *([name] for name in members_first)):
            await asyncio.gather(*(self._settle(name, settings) for name in names if name in due))
        warn_of_unknown_models(self._keys, self._manager.catalog, self._manager.repository)
        failed = f", but for {', '.join(sorted(self._unsettled))}" if self._unsettled else ""
        announce(f"Applied {file_name}{failed}.")

    async def _settle(self, name: str, settings: Settings) -> None:
        changer, resolved, control = self._manager.changer, self._stated.get(name), settings.triton.control

        async def find() -> ResolvedTarget:
            assert resolved
            return resolved

        is_chosen = control.mode is not ControlMode.EXPLICIT or {name, "*"} & {*control.startup_models}
        with suppress(HandrailError):  # it has been logged, and the next save tries again
            if resolved is None:
                await changer.remove(name)
            elif isinstance(resolved.found, ModelPlan) or is_chosen or changer.serves(name):
                await changer.put(name, find, is_forced=False)
            self._manager.triton_targets.move(name, None)
            self._unsettled.discard(name)


def _secret_files(sources: SettingSources) -> list[str]:
    return [key.file for key in sources.file.keys if key.file]


def _mark_of(path: str) -> tuple[int, ...]:
    try:
        facts = os.stat(path)  # noqa: PTH116
    except OSError:
        return ()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _without_fixed_changes(old: SettingSources, new: SettingSources) -> tuple[SettingSources, list[str]]:
    """Also returns the keys of the edited settings that only a start reads."""
    fixed = [name for name, one in SETTINGS.items() if not one.is_per_model and name != "--api-key"]
    values = SettingValues({name: value for name, value in new.file.values.items() if name not in fixed})
    values.update({name: value for name, value in old.file.values.items() if name in fixed})
    before, after = old.shared, new.shared
    edited = [SETTINGS[name].key for name in fixed if before[name] != after[name]]
    return replace(new, file=replace(new.file, values=values)), edited


def _by_name(resolved: list[ResolvedTarget]) -> tuple[dict[str, ResolvedTarget], Sequence[str]]:
    """Also returns the names of the Triton models, with members before their ensembles."""
    stated = {name: one for one in resolved for name in one.names()}
    planner = replace(TritonTargets(resolved).planner((), False), place=dict)
    sources = planner.scan()
    jobs = planner.plan(sources, sources, {})
    for job in jobs:
        if len(sources[job.name]) > 1:
            raise HandrailError(job.fault or job.name)
    return stated, [job.name for job in jobs if job.name in stated]


def _differ(old: ResolvedTarget | None, new: ResolvedTarget | None) -> bool:
    return not (old and new and old.has_same_workers(new) and old.adapters == new.adapters)
