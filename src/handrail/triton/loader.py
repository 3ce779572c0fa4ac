"""Turns the plan of one version into a running model, and ends it again."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from handrail.core.repository import Repository, TensorModel
from handrail.core.specs import TritonSpec
from handrail.settings.options import TritonOptions
from handrail.supervisor.process import WorkerOptions
from handrail.targets.plan import ModelPlan
from handrail.triton.completion import complete, may_have_hook
from handrail.triton.deadlocks import DeadlockDetector
from handrail.triton.devices import Place
from handrail.triton.ensemble.model import Ensemble
from handrail.triton.ensemble.steps import check_ensemble
from handrail.triton.entries import LoadedVersion
from handrail.triton.execution_env import execution_python
from handrail.triton.fingerprints import Fingerprint, drop_stale_bytecode, of_version
from handrail.triton.model import TritonModel
from handrail.triton.pending import PendingModel
from handrail.triton.planning import config_of, failing_the_load, with_config
from handrail.triton.services import RepositoryServices

logger = logging.getLogger("handrail")

_IDLE_CHECK_S = 0.05


class Loader:
    def __init__(
        self,
        repository: Repository,
        options: TritonOptions,
        worker_options: Callable[[ModelPlan], WorkerOptions],
        place: Place,
    ) -> None:
        self._repository = repository
        self._options = options
        self._worker_options = worker_options
        self._place = place
        self._deadlocks = DeadlockDetector()
        self._running: dict[TritonModel, RepositoryServices] = {}

    def stand_in(self, plan: ModelPlan) -> PendingModel:
        return PendingModel(
            plan.info,
            self._repository.find,
            has_final_config=not self._needs_completion(plan),
            max_waiting=self._max_waiting(plan),
        )

    async def load(self, plan: ModelPlan, files: Fingerprint, current: LoadedVersion | None) -> LoadedVersion:
        """Returns `current` if it was loaded from the same plan and files."""
        files = of_version(files, plan.info.version)
        if plan.info.is_ensemble:
            with failing_the_load(plan.info.name):
                plan = with_config(plan, check_ensemble(config_of(plan.info), self._repository))
        if current and (current.plan, current.files) == (plan, files):
            return current
        if plan.info.is_ensemble:
            return LoadedVersion(Ensemble(plan.info, self._repository, self._max_waiting(plan)), plan, files)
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

    def _needs_completion(self, plan: ModelPlan) -> bool:
        return self._options.control.completes_config and may_have_hook(plan)

    def _max_waiting(self, plan: ModelPlan) -> int:
        return self._worker_options(plan).queue.max_waiting

    async def _prepare(self, plan: ModelPlan) -> tuple[ModelPlan, WorkerOptions]:
        """Settles the model's Python and its final config."""
        assert isinstance(plan.spec, TritonSpec)
        plan = replace(plan, spec=replace(plan.spec, log=self._options.log))
        options = self._worker_options(plan)
        with failing_the_load(plan.info.name):
            options = replace(options, python=options.python or await execution_python(plan))
        if self._needs_completion(plan):
            plan = await complete(plan, options, self._place)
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
