"""The models of one machine, started and stopped together."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from pathlib import Path

from handrail.app.changer import ModelChanger
from handrail.app.planning import plan_targets
from handrail.app.targets import ResolvedTarget
from handrail.app.triton_targets import TritonTargets
from handrail.app.workers import WorkerPlanner, count_copies, plan_workers
from handrail.core.model import Catalog, Model
from handrail.core.specs import HandlerSpec, exported_file
from handrail.logs.progress import step, watched_steps, watching
from handrail.repository.load_jobs import LoadJob
from handrail.repository.repository import ModelRepository
from handrail.settings.options import ModelSettings, Settings, TritonOptions
from handrail.supervisor.model import run_together
from handrail.supervisor.process import WorkerOptions
from handrail.targets.plan import ModelPlan


class LocalModelManager:
    """`neighbours` run elsewhere, and are here for the Triton models to call."""

    def __init__(
        self,
        resolved: list[ResolvedTarget],
        triton: TritonOptions,
        workers: WorkerPlanner,
        *,
        neighbours: Iterable[Model] = (),
    ) -> None:
        self.first_targets = {name: one for one in resolved for name in one.names()}
        self.catalog = Catalog(neighbours)
        self.triton_targets = TritonTargets(resolved)
        self.repository = ModelRepository(self.triton_targets.planner, self.catalog, triton, self)
        self.changer = ModelChanger(resolved, self.catalog, self.repository, self.triton_targets)
        self._workers = workers
        self._steps = watched_steps()
        self._starts: dict[str, Callable[[], Awaitable[None]]] = {}
        for name, one in self.first_targets.items():
            self.catalog.put(name, ())  # the first is the default model, whichever loads first
            if isinstance(one.found, ModelPlan):
                job = LoadJob(name, (one.found,), settings=one.target.settings)
                self._starts[name] = self.repository.host(job)
        self.repository.prepare()

    async def start(self) -> None:
        """Load every model. The first failure ends the other loads, and is raised."""
        self.changer.watcher.start()
        starts = [*self._starts.items(), ("Triton models", self.repository.start)]
        self._starts.clear()
        with watching(self._steps):
            await run_together(_shown(name, start) for name, start in starts)
        self._workers.memory.is_starting = False
        self.changer.queue.open()

    async def stop(self) -> None:
        self.changer.queue.close()
        await asyncio.gather(self.changer.watcher.stop(), self.changer.queue.wait_closed())
        await self.repository.stop()

    def kill(self) -> None:
        self.changer.queue.close()
        self.repository.kill()

    def options(self, plan: ModelPlan, settings: ModelSettings) -> WorkerOptions:
        """Asked before each load."""
        if settings.code.reload and plan.code_folder:
            self.changer.watcher.watch(plan.info.name, plan.code_folder, exported_file(plan.spec))
        # A handler that already runs under another name is a second copy.
        others = (one.spec for one in self.repository.loader.running if one.info.name != plan.info.name)
        files = (Path(spec.file).resolve() for spec in (plan.spec, *others) if isinstance(spec, HandlerSpec))
        uses = self._workers.handler_uses | Counter(files)
        return replace(self._workers, handler_uses=uses).options(plan, settings)

    def count_copies(self, plan: ModelPlan, settings: ModelSettings) -> int:
        return count_copies(plan, settings)


def plan_manager(settings: Settings, *, print_to_stderr: bool = False) -> LocalModelManager:
    """Find and download the models. Nothing is started."""
    resolved = plan_targets(settings)
    plans = [one.found for one in resolved if isinstance(one.found, ModelPlan)]
    workers = plan_workers(
        plans,
        settings.triton.finalize_s,
        print_to_stderr=print_to_stderr,
        memory_budget_bytes=settings.memory_budget_bytes,
    )
    return LocalModelManager(resolved, settings.triton, workers)


async def _shown(name: str, start: Callable[[], Awaitable[None]]) -> None:
    with step(f"Loading {name}"):
        await start()
