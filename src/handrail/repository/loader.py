"""Turns the plan of one version into a running model, and ends it again."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import Catalog, Model, ModelInfo, ModelKind
from handrail.core.repository import Repository, TensorModel
from handrail.core.specs import TritonSpec, exported_file
from handrail.repository.entries import LoadedVersion
from handrail.repository.fingerprints import drop_stale_bytecode, of_version
from handrail.repository.load_jobs import LoadJob
from handrail.repository.pending import PendingModel
from handrail.repository.views import tensor_view
from handrail.settings.options import ModelSettings, TritonOptions
from handrail.supervisor.adapters import AdaptedModel
from handrail.supervisor.model import SupervisedModel
from handrail.supervisor.process import WorkerOptions
from handrail.targets.plan import ModelPlan
from handrail.triton.completion import complete, may_be_incomplete
from handrail.triton.deadlocks import DeadlockDetector
from handrail.triton.ensemble.model import Ensemble
from handrail.triton.ensemble.steps import check_ensemble
from handrail.triton.execution_env import execution_python
from handrail.triton.exported import unused_accelerators
from handrail.triton.model import TritonModel
from handrail.triton.planning import config_of, failing_the_load, with_config
from handrail.triton.services import RepositoryServices

logger = logging.getLogger("handrail")

_IDLE_CHECK_S = 0.05


class WorkerSource(Protocol):
    def options(self, plan: ModelPlan, settings: ModelSettings) -> WorkerOptions: ...

    def count_copies(self, plan: ModelPlan, settings: ModelSettings) -> int: ...


class Loader:
    def __init__(
        self, repository: Repository, catalog: Catalog, options: TritonOptions, workers: WorkerSource
    ) -> None:
        self._repository = repository
        self._catalog = catalog
        self._options = options
        self._workers = workers
        self._deadlocks = DeadlockDetector()
        self._running: dict[SupervisedModel, RepositoryServices | None] = {}

    @property
    def running(self) -> list[SupervisedModel]:
        """Also those on their way in or out."""
        return list(self._running)

    def stand_in(self, plan: ModelPlan, job: LoadJob) -> PendingModel:
        return PendingModel(
            plan.info,
            self._repository.find,
            has_final_config=not self._needs_completion(plan),
            max_waiting=job.settings.queue.max_waiting,
        )

    def host(self, job: LoadJob) -> tuple[LoadedVersion, SupervisedModel | AdaptedModel]:
        """A handler, pipeline or checkpoint. It queues requests until the second result is started."""
        [plan], own = job.plans, job.settings
        workers = SupervisedModel(
            plan, self._workers.options(plan, own), self._workers.count_copies(plan, own)
        )
        self._running[workers] = None
        model: SupervisedModel | AdaptedModel = workers
        if plan.info.kind is ModelKind.ENGINE:
            model = AdaptedModel(workers, own.aliases, allows_changes=own.allows_adapter_changes)
        return LoadedVersion(tensor_view(model), model, workers, plan, job.files, own), model

    async def load(self, plan: ModelPlan, job: LoadJob, current: LoadedVersion | None) -> LoadedVersion:
        """Returns `current` if it was loaded from the same plan, files and settings."""
        if job.is_hosted:
            version, hosted = self.host(job)
            assert version.workers
            await self._start(hosted, version.workers)
            return version
        files = of_version(job.files, plan.info.version)
        if plan.info.is_ensemble:
            with failing_the_load(plan.info.name):
                plan = with_config(plan, check_ensemble(config_of(plan.info), self._repository))
        if current and (current.plan, current.files, current.settings) == (plan, files, job.settings):
            return current
        if plan.info.is_ensemble:
            ensemble = Ensemble(plan.info, self._repository, job.settings.queue.max_waiting)
            return LoadedVersion(ensemble, ensemble, None, plan, files, job.settings)
        assert plan.code_folder
        await asyncio.to_thread(drop_stale_bytecode, plan.code_folder, files)
        services = RepositoryServices(self._repository, self._deadlocks)
        model = services.model = TritonModel(*await self._prepare(plan, job), services)
        self._running[model] = services
        await self._start(model, model)
        return LoadedVersion(model, model, model, plan, files, job.settings)

    async def retire(self, version: LoadedVersion) -> None:
        """Let its open requests end, and then stop it."""
        if workers := version.workers:
            info = workers.info
            with suppress(HandrailError):  # with no successor, it answers them itself
                workers.move_waiting(_find_successor(self._catalog, info, info.name, info.version))
            await workers.drain()
            divert(workers, self._catalog).settle()  # for a request that chose it, and is still being parsed
            await self._stop(workers)
        else:
            while is_busy(version.model):
                await asyncio.sleep(_IDLE_CHECK_S)

    async def stop(self) -> None:
        await asyncio.gather(*(self._stop(model) for model in self._running))

    def kill(self) -> None:
        for model in self._running:
            model.kill()

    def _needs_completion(self, plan: ModelPlan) -> bool:
        return self._options.control.completes_config and may_be_incomplete(plan)

    async def _prepare(self, plan: ModelPlan, job: LoadJob) -> tuple[ModelPlan, WorkerOptions]:
        """Settles the model's Python and its final config."""
        assert isinstance(plan.spec, TritonSpec)
        log, rows = self._options.log, self._options.control.default_max_batch_size
        plan = replace(plan, spec=replace(plan.spec, log=log, default_max_batch_size=rows))
        options = self._workers.options(plan, job.settings)
        with failing_the_load(plan.info.name):
            options = replace(options, python=options.python or await execution_python(plan))
        if self._needs_completion(plan):
            plan = await complete(plan, options, job.place)
        if (signature := plan.info.signature) and not (signature.inputs or signature.outputs):
            logger.warning("'%s' declares no tensors; `handrail check` drafts a config.", plan.info.name)
        for name in unused_accelerators(config_of(plan.info)) if exported_file(plan.spec) else ():
            logger.warning("'%s' runs without its accelerator '%s'.", plan.info.name, name)
        return plan, options

    async def _start(self, model: SupervisedModel | AdaptedModel, workers: SupervisedModel) -> None:
        try:
            await model.start()
        except Exception:
            await self._stop(workers)
            raise
        except asyncio.CancelledError:
            workers.kill()
            await self._stop(workers)
            raise

    async def _stop(self, model: SupervisedModel) -> None:
        await model.stop()
        if services := self._running.pop(model, None):
            services.close()


def divert(model: SupervisedModel, catalog: Catalog) -> PendingModel:
    """Its new requests wait until the result is settled, and then go to whatever has its name."""
    find, max_waiting = partial(_find_successor, catalog, model.info), model.options.queue.max_waiting + 1
    model.diversion = stand_in = PendingModel(model.info, find, max_waiting=max_waiting)
    return stand_in


def _find_successor(catalog: Catalog, old: ModelInfo, name: str, version: int) -> Model:
    new = catalog.find(name, version)
    if (new.info.kind, new.info.task) != (old.kind, old.task):
        raise HandrailError(f"'{name}' has just become another kind of model.", ErrorCode.UNAVAILABLE)
    return new


def is_busy(model: TensorModel) -> bool:
    activity = model.activity
    return bool(activity.running or activity.waiting)
