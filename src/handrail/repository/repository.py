"""The repository: which models load and when, and what the server says about them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping
from pathlib import Path
from typing import Any

from handrail.core.custom_metrics import CustomMetrics
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import Catalog, ModelInfo, ModelKind, ModelsByName
from handrail.core.repository import IndexEntry, TensorModel
from handrail.repository.entries import RepositoryEntry, index_entry
from handrail.repository.fingerprints import Fingerprint
from handrail.repository.lifecycle import LoadTask, ModelLifecycle
from handrail.repository.load_jobs import LoadJob, LoadPlanner, Sources, members_of
from handrail.repository.loader import Loader, WorkerSource
from handrail.repository.pending import PendingModel
from handrail.repository.views import tensor_view
from handrail.settings.options import ControlMode, TritonOptions
from handrail.supervisor.instance import SHUTTING_DOWN
from handrail.system.private_folders import PrivateFolders
from handrail.triton.deadlocks import await_loads
from handrail.triton.execution_env import execution_env_path
from handrail.triton.planning import SERVE_THE_REST

logger = logging.getLogger("handrail")

# Is given the names that are other models', and whether to note the files' sizes and times.
MakePlanner = Callable[[Collection[str], bool], LoadPlanner]


class ModelRepository:
    """Keeps `catalog` up to date. A model that takes no tensors is shown here as a view."""

    def __init__(
        self, make_planner: MakePlanner, catalog: Catalog, options: TritonOptions, workers: WorkerSource
    ) -> None:
        self.custom_metrics = CustomMetrics()
        self._catalog = catalog
        self._control = options.control
        self._views = {model.info.name: tensor_view(model) for model in catalog}  # these run elsewhere
        self._served = ModelsByName(self._views.values())
        self._other_names = frozenset(self._views)  # than Triton models'; threads read it
        self._make_planner = make_planner
        self._tracks_files = self._control.mode is not ControlMode.NONE
        self._private = PrivateFolders()
        self._private.add([Path(options.log.file).parent] if options.log.file else [])
        self.loader = Loader(self, catalog, options, workers)
        self.lifecycle = ModelLifecycle(self.loader, self._publish, self._private.hide)
        self._first_jobs: list[LoadJob] = []
        self._has_started = False
        self._is_stopping = False

    def __iter__(self) -> Iterator[TensorModel]:
        return iter(self._served)

    def versions(self, name: str) -> list[TensorModel]:
        try:
            return self._served.versions(name)
        except HandrailError:
            if entry := self.lifecycle.entries.get(name):
                raise _absence(entry) from None
            raise

    def find(self, name: str, version: int | None = None) -> TensorModel:
        highest = self.versions(name)[-1]
        return highest if version is None else self._served.find(name, version)

    async def wait_for_load(self, name: str) -> None:
        if (entry := self.lifecycle.entries.get(name)) and entry.pending:
            await_loads(self._pending_with_members(name))
            await entry.pending[0].wait()

    def index(self) -> list[IndexEntry]:
        sources, rows = self._planner.scan(), {}
        for name in sorted({*sources, *self.lifecycle.entries, *self._views}):
            known = self.lifecycle.entries[name].index() if name in self.lifecycle.entries else []
            rows[name] = known or ([IndexEntry(name)] if name in sources else [])
        rows |= {name: [index_entry(view)] for name, view in self._views.items()}
        return [row for versions in rows.values() for row in versions]

    def failures(self) -> dict[str, str]:
        entries = self.lifecycle.entries.items()
        causes = {name: entry.failure or entry.reload_failure for name, entry in entries}
        return {name: self._private.hide(cause) for name, cause in causes.items() if cause}

    async def check_ready(self) -> None:
        if self._has_started and not self._control.has_strict_readiness:
            return
        unready = (model for model in self._catalog if model.state.makes_server_unready)
        states = ", ".join(dict.fromkeys(f"'{model.info.name}' is {model.state.value}" for model in unready))
        if states or not self._has_started:
            raise HandrailError(f"Not ready: {states or 'the server is starting'}.", ErrorCode.UNAVAILABLE)

    async def load(self, name: str, config_json: str | None = None) -> None:
        self._check_controllable(name)
        jobs = await asyncio.to_thread(self._plan_load, name, config_json, self._sent_configs())
        self._check_controllable(name)  # a signal may have come meanwhile
        if fault := jobs[-1].fault:
            logger.error(fault)
            raise _unreadable(name, self._private.hide(fault))
        await_loads(job.name for job in jobs)
        self.lifecycle.entry(name).is_requested = True
        if failure := await _wait_for(self.lifecycle.load(jobs)[name]):
            logger.error(failure)
            raise HandrailError(f"load failed for model '{name}': {self._private.hide(failure)}")

    async def unload(self, name: str, *, with_dependents: bool = False) -> None:
        self._check_controllable(name)
        if not self._has_started:  # an ensemble that lost a member now would fail the start
            raise HandrailError("Nothing can be unloaded while the server starts.", ErrorCode.UNAVAILABLE)
        if entry := self.lifecycle.entries.get(name):
            await_loads([name])
            await self.lifecycle.unload(entry, with_members=with_dependents)

    def host(self, job: LoadJob) -> Callable[[], Coroutine[Any, Any, None]]:
        """List one of the first handlers or checkpoints. Returns what starts it."""
        entry, (version, model) = self.lifecycle.entry(job.name), self.loader.host(job)
        entry.job, entry.is_requested = job, True
        entry.serve({model.info.version: version})
        self._publish(entry)
        return model.start

    async def plan_apart(self, name: str, make_planner: MakePlanner) -> list[LoadJob]:
        """For a model from another place than its own. It comes last, after the members that it lacks."""
        served = {model.info.name for model in self._served} - {name}
        planner = make_planner(served, self._tracks_files)
        if name not in (sources := await asyncio.to_thread(planner.scan)):
            raise HandrailError(f"The folder of '{name}' no longer holds it.")
        jobs = await asyncio.to_thread(self._plan, [name], sources, {}, planner)
        if fault := next((job.fault for job in jobs if job.fault), None):
            raise HandrailError(fault)
        return jobs

    def prepare(self) -> None:
        """Read the configs of the models that load at the start. Nothing is started."""
        sources = self._planner.scan()
        names = self._startup_names(sources)
        jobs = self._plan(names, sources, {})
        faults = [job.fault for job in jobs if job.fault]
        if faults and self._control.exits_on_error:
            has_others = len(faults) < len(jobs) + len(self._other_names)
            raise HandrailError("\n".join([*faults, SERVE_THE_REST] if has_others else faults))
        for name in names:
            self.lifecycle.entry(name).is_requested = True
        self._first_jobs = jobs
        self.lifecycle.expect(jobs)

    async def start(self) -> None:
        for outcome in asyncio.as_completed(self.lifecycle.load(self._first_jobs).values()):
            if failure := await outcome:
                if self._control.exits_on_error:
                    raise HandrailError(failure, ErrorCode.UNAVAILABLE)
                logger.error(failure)
        self._has_started = True
        if self._control.mode is ControlMode.POLL and self._control.poll_s:
            self.lifecycle.spawn(self._poll())

    async def stop(self) -> None:
        self._has_started, self._is_stopping = False, True
        await self.lifecycle.stop()

    def kill(self) -> None:
        self.lifecycle.kill()

    @property
    def _planner(self) -> LoadPlanner:
        return self._make_planner(self._other_names, self._tracks_files)

    def _startup_names(self, sources: Sources) -> list[str]:
        chosen = self._control.startup_models
        if self._control.mode is not ControlMode.EXPLICIT or chosen == ("*",):
            return list(sources)
        for name in chosen:
            if name not in sources and name not in self._other_names:
                message = f"--load-model names '{name}', and no repository has such a model."
                if self._control.exits_on_error:
                    raise HandrailError(message, ErrorCode.NOT_FOUND)
                logger.error(message)
        return [name for name in chosen if name in sources]

    def _check_controllable(self, name: str) -> None:
        if self._control.mode is not ControlMode.EXPLICIT:
            message = (
                "explicit model load / unload is not allowed if polling is enabled, "
                "or in any mode but --model-control-mode=explicit."
            )
            raise HandrailError(message, ErrorCode.UNAVAILABLE)
        if self._is_stopping:
            raise HandrailError(SHUTTING_DOWN, ErrorCode.UNAVAILABLE)
        if name in self._other_names:
            raise HandrailError(f"'{name}' is no Triton model, so it stays loaded as it is.")

    def _pending_with_members(self, name: str) -> Iterator[str]:
        yield name
        if (entry := self.lifecycle.entries.get(name)) and entry.pending:
            for member in members_of(entry.pending[0].info):
                yield from self._pending_with_members(member)

    def _sent_configs(self) -> dict[str, str | None]:
        """A member that was loaded with a config of the client's keeps it when an ensemble loads."""
        entries = self.lifecycle.entries.values()
        return {entry.name: entry.job.config_json for entry in entries if entry.job and entry.served}

    def _plan(
        self,
        names: list[str],
        sources: Sources,
        configs: Mapping[str, str | None],
        planner: LoadPlanner | None = None,
    ) -> list[LoadJob]:
        """Also notes the folders that the failures of these loads may name."""
        jobs = (planner or self._planner).plan(names, sources, configs)
        folders = [source.folder for job in jobs for source in sources[job.name]]
        plans = (plan for job in jobs for plan in job.plans)
        outside = (
            path
            for plan in plans
            if (path := execution_env_path(plan)) and not path.is_relative_to(plan.code_folder or "")
        )
        self._private.add(path.absolute().parent for path in (*folders, *outside))
        return jobs

    def _plan_load(self, name: str, config_json: str | None, configs: dict[str, str | None]) -> list[LoadJob]:
        if name not in (sources := self._planner.scan()):
            raise _unreadable(name, f"No repository has a model named '{name}'.")
        return self._plan([name], sources, configs | {name: config_json})

    async def _poll(self) -> None:
        seen = {job.name: job.files for job in self._first_jobs}
        while True:
            await asyncio.sleep(self._control.poll_s)
            try:
                gone, jobs = await asyncio.to_thread(self._plan_changes, seen)
            except (HandrailError, OSError) as error:
                logger.error("The repository could not be read: %s", error)
                continue
            for name in gone:
                del seen[name]
                if name not in self._other_names:
                    await self.lifecycle.unload(self.lifecycle.entry(name))
            seen |= {job.name: job.files for job in jobs}
            for outcome in self.lifecycle.load(jobs).values():
                if failure := await outcome:
                    logger.error(failure)

    def _plan_changes(self, seen: dict[str, Fingerprint]) -> tuple[list[str], list[LoadJob]]:
        for location in self._planner.locations:
            location.path.stat()  # a volume that is away for a moment must not unload every model
        sources = self._planner.scan()
        changed = [name for name in sources if seen.get(name) != self._planner.files_of(sources[name])]
        return [name for name in seen if name not in sources], self._plan(changed, sources, {})

    def _publish(self, entry: RepositoryEntry) -> None:
        if entry.name in self._views:  # a folder that took its name has only been refused
            return
        # Until `auto_complete_config` has run, clients would be told of the wrong tensors.
        known = [model for model in entry.pending if model.has_final_config]
        lingering = [version.model for version in entry.lingering]
        self._served.put(entry.name, entry.models or lingering or known)
        listed = [version.listed for version in entry.served.values()]
        self._catalog.put(entry.name, listed or self._stand_ins(entry))
        self._other_names = self._other_names - {entry.name} | ({entry.name} if entry.is_hosted else set())

    def _stand_ins(self, entry: RepositoryEntry) -> list[PendingModel]:
        """What keeps the server from being ready while no version serves."""
        if not self._control.has_strict_readiness:
            return [] if self._has_started else entry.pending
        if entry.pending or not entry.failure:
            return entry.pending
        model = PendingModel(ModelInfo(entry.name, ModelKind.TRITON), self.find)
        model.settle(entry.failure)
        return [model]


def _absence(entry: RepositoryEntry) -> HandrailError:
    if entry.pending:
        return HandrailError(
            f"Request for unknown model: '{entry.name}' is not at ready state; it is still loading.",
            ErrorCode.UNAVAILABLE,
        )
    cause = "it failed to load, and the index has the reason" if entry.failure else "it is not loaded"
    absence = "has no available versions" if entry.reasons else "is not found"
    return HandrailError(
        f"Request for unknown model: '{entry.name}' {absence}; {cause}.", ErrorCode.NOT_FOUND
    )


def _unreadable(name: str, cause: str) -> HandrailError:
    message = f"failed to load '{name}', failed to poll from model repository: {cause}"
    return HandrailError(message, ErrorCode.INTERNAL)


async def _wait_for(outcome: LoadTask) -> str | None:
    """The load goes on if the caller is cancelled."""
    await asyncio.wait([outcome])
    if outcome.cancelled():
        raise HandrailError(SHUTTING_DOWN, ErrorCode.UNAVAILABLE)
    return outcome.result()
