"""The models that the settings name, started and stopped together."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

from handrail.app.targets import ResolvedTarget, resolve_targets
from handrail.app.triton_targets import TritonTargets
from handrail.app.workers import WorkerPlanner, count_copies, plan_workers
from handrail.core.errors import HandrailError
from handrail.core.model import Catalog, Model, ModelKind
from handrail.core.specs import TritonSpec
from handrail.logs.progress import step, watched_steps, watching
from handrail.settings.options import ModelSettings, Settings, TritonOptions
from handrail.settings.toml_file import naming_origin
from handrail.supervisor.adapters import AdaptedModel, attach_adapters
from handrail.supervisor.memory import MemoryPool
from handrail.supervisor.model import SupervisedModel, run_together
from handrail.supervisor.process import WorkerOptions
from handrail.targets.plan import ModelPlan
from handrail.targets.resolve import find_aliases
from handrail.triton.load_jobs import name_clash
from handrail.triton.repository import ModelRepository


class LocalModelManager:
    """Handlers and checkpoints are fixed at the start. Triton models are the repository's."""

    def __init__(
        self, models: list[SupervisedModel], catalog: Catalog, repository: ModelRepository, memory: MemoryPool
    ) -> None:
        self._memory = memory
        self._models = models
        self._steps = watched_steps()
        self.catalog = catalog
        self.repository = repository

    async def start(self) -> None:
        """Load every model. The first failure ends the other loads, and is raised."""
        fixed_starts = (_shown(model.info.name, model.start) for model in self._models)
        with watching(self._steps):
            await run_together([*fixed_starts, _shown("Triton models", self.repository.start)])
        self._memory.is_starting = False

    async def stop(self) -> None:
        await asyncio.gather(*(model.stop() for model in self._models), self.repository.stop())

    def kill(self) -> None:
        for model in self._models:
            model.kill()
        self.repository.kill()


async def _shown(name: str, start: Callable[[], Awaitable[None]]) -> None:
    with step(f"Loading {name}"):
        await start()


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
    return build_manager(resolved, settings.triton, workers)


def plan_targets(settings: Settings) -> list[ResolvedTarget]:
    """Their names have been checked, and their plans have their limits and adapters."""
    resolved = resolve_targets(settings)
    fixed = [one for one in resolved if isinstance(one.found, ModelPlan)]
    names = [name for one in resolved for name in one.names()]
    plans = [_own_plan(one) for one in fixed]
    _check_names([plan.info.name for plan in plans], names)
    _check_adapter_names([name for one in fixed for name in one.target.adapters], names)
    plans = attach_adapters(plans, settings.adapters, find_aliases(settings.model.aliases))
    final = iter(plans)
    return [replace(one, found=next(final)) if isinstance(one.found, ModelPlan) else one for one in resolved]


def build_manager(
    resolved: list[ResolvedTarget],
    triton: TritonOptions,
    workers: WorkerPlanner,
    *,
    neighbours: Iterable[Model] = (),
) -> LocalModelManager:
    """`neighbours` run elsewhere, and are here for the Triton models to call."""
    models, served = [], {}
    for plan, own in ((one.found, one.target.settings) for one in resolved):
        if isinstance(plan, ModelPlan):
            models.append(SupervisedModel(plan, workers.options(plan, own), count_copies(plan, own)))
            served[plan.info.name] = [_with_adapters(models[-1], own)]
    catalog = Catalog(neighbours)
    for name in (name for one in resolved for name in one.names()):
        catalog.put(name, served.get(name, ()))
    located = TritonTargets(resolved)

    def worker_options(plan: ModelPlan) -> WorkerOptions:
        return workers.options(plan, located.settings_of(plan.info.name))

    repository = ModelRepository(located.locations, catalog, triton, worker_options, located.place)
    repository.prepare()
    return LocalModelManager(models, catalog, repository, workers.memory)


def _own_plan(resolved: ResolvedTarget) -> ModelPlan:
    """With the limits and the adapters of its target."""
    plan, target = resolved.found, resolved.target
    assert isinstance(plan, ModelPlan)
    assert not isinstance(plan.spec, TritonSpec)
    plan = replace(plan, spec=replace(plan.spec, limits=target.settings.limits))
    with naming_origin(target.origin):
        return attach_adapters([plan], target.adapters, target.settings.aliases)[0]


def _check_names(fixed_names: list[str], names: list[str]) -> None:
    """A clash between Triton models is the repository's to report, as it need not stop the server."""
    uses = Counter(names)
    for name in fixed_names:
        if uses[name] > 1:
            raise HandrailError(name_clash(name, uses[name]))


def _check_adapter_names(adapters: list[str], names: list[str]) -> None:
    """A request may choose an adapter by its name alone."""
    uses = Counter([*adapters, *names])
    if taken := next((name for name in adapters if uses[name] > 1), None):
        raise HandrailError(f"An adapter cannot be named '{taken}', as another adapter or a model is.")


def _with_adapters(model: SupervisedModel, settings: ModelSettings) -> Model:
    if model.info.kind is not ModelKind.ENGINE:
        return model
    return AdaptedModel(model, settings.aliases, allows_changes=settings.allows_adapter_changes)
