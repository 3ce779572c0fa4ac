"""Turns the plan of one version into a running model, and ends it again."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from handrail.core.errors import HandrailError
from handrail.core.repository import Repository, TensorModel
from handrail.core.specs import LogOptions, TritonSpec
from handrail.supervisor.process import WorkerOptions
from handrail.targets.plan import ModelPlan
from handrail.triton.completion import complete, may_have_hook
from handrail.triton.deadlocks import DeadlockDetector
from handrail.triton.devices import Devices
from handrail.triton.ensemble.model import Ensemble
from handrail.triton.ensemble.steps import check_ensemble
from handrail.triton.entries import LoadedVersion
from handrail.triton.execution_env import execution_python
from handrail.triton.fingerprints import Fingerprint, drop_stale_bytecode, of_version
from handrail.triton.model import TritonModel
from handrail.triton.planning import config_of, with_config
from handrail.triton.services import RepositoryServices

logger = logging.getLogger("handrail")

_IDLE_CHECK_S = 0.05


@dataclass(frozen=True, slots=True)
class LoadOptions:
    worker_options: Callable[[ModelPlan], WorkerOptions]
    devices: Devices
    log: LogOptions
    completes_config: bool


class Loader:
    def __init__(self, options: LoadOptions, repository: Repository) -> None:
        self._options = options
        self._repository = repository
        self._deadlocks = DeadlockDetector()
        self._running: dict[TritonModel, RepositoryServices] = {}

    def needs_completion(self, plan: ModelPlan) -> bool:
        return self._options.completes_config and may_have_hook(plan)

    def max_waiting(self, plan: ModelPlan) -> int:
        return self._options.worker_options(plan).queue.max_waiting

    async def load(self, plan: ModelPlan, files: Fingerprint, current: LoadedVersion | None) -> LoadedVersion:
        """Returns `current` if it was loaded from the same plan and files."""
        files = of_version(files, plan.info.version)
        if plan.info.is_ensemble:
            plan = self._check_ensemble(plan)
        if current and (current.plan, current.files) == (plan, files):
            return current
        if plan.info.is_ensemble:
            return LoadedVersion(Ensemble(plan.info, self._repository, self.max_waiting(plan)), plan, files)
        assert plan.code_folder
        await asyncio.to_thread(drop_stale_bytecode, plan.code_folder, files)
        return LoadedVersion(await self._start(*await self._prepare(plan)), plan, files)

    async def retire(self, model: TensorModel) -> None:
        """Let its open requests end, and then stop it."""
        if isinstance(model, TritonModel):
            await model.drain()
            await self._stop(model)
        else:
            while is_busy(model):
                await asyncio.sleep(_IDLE_CHECK_S)

    async def stop(self) -> None:
        await asyncio.gather(*(self._stop(model) for model in self._running))

    def kill(self) -> None:
        for model in self._running:
            model.kill()

    def _check_ensemble(self, plan: ModelPlan) -> ModelPlan:
        try:
            return with_config(plan, check_ensemble(config_of(plan.info), self._repository))
        except HandrailError as error:
            raise HandrailError(f"'{plan.info.name}' failed to load: {error}.") from error

    async def _prepare(self, plan: ModelPlan) -> tuple[ModelPlan, WorkerOptions]:
        """Settles the model's Python and its final config."""
        assert isinstance(plan.spec, TritonSpec)
        plan = replace(plan, spec=replace(plan.spec, log=self._options.log))
        options = self._options.worker_options(plan)
        options = replace(options, python=options.python or await execution_python(plan))
        if self.needs_completion(plan):
            plan = await complete(plan, options, self._options.devices)
        if (signature := plan.info.signature) and not (signature.inputs or signature.outputs):
            logger.warning("'%s' declares no tensors; `handrail check` drafts a config.", plan.info.name)
        return plan, options

    async def _start(self, plan: ModelPlan, options: WorkerOptions) -> TritonModel:
        services = RepositoryServices(self._repository, self._deadlocks)
        model = services.model = TritonModel(plan, options, services)
        self._running[model] = services
        try:
            await model.start()
        except Exception:
            await self._stop(model)
            raise
        except asyncio.CancelledError:
            model.kill()
            await self._stop(model)
            raise
        return model

    async def _stop(self, model: TritonModel) -> None:
        await model.stop()
        if services := self._running.pop(model, None):
            services.close()


def is_busy(model: TensorModel) -> bool:
    activity = model.activity
    return bool(activity.running or activity.waiting)
