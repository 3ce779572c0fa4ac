"""The models that the settings name, started and stopped together."""

import asyncio
from collections import Counter

from handrail.app.settings import Settings
from handrail.core.errors import HandrailError
from handrail.core.model import Catalog, ModelKind
from handrail.core.specs import Weights
from handrail.hosting.plan import ModelPlan
from handrail.hosting.process import WorkerOptions
from handrail.hosting.supervisor import SupervisedModel
from handrail.hosting.targets import find_path, plan_target


class Fleet:
    def __init__(self, models: list[SupervisedModel]) -> None:
        self._models = models
        self.catalog = Catalog(models)

    async def start(self) -> None:
        """Load every model. The first failure ends the other loads, and is raised."""
        try:
            async with asyncio.TaskGroup() as loads:
                for model in self._models:
                    loads.create_task(model.start())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def stop(self) -> None:
        await asyncio.gather(*(model.stop() for model in self._models))

    def kill(self) -> None:
        for model in self._models:
            model.kill()


def plan_fleet(settings: Settings, *, print_to_stderr: bool = False) -> Fleet:
    """Find and download the models. Nothing is started."""
    aliases = {hub_id: _alias_folder(hub_id, folder) for hub_id, folder in settings.aliases.items()}
    by_target = [plan_target(target, settings.weights, aliases) for target in settings.targets]
    _check_names(by_target)
    plans = [plan for target_plans in by_target for plan in target_plans]
    if settings.weights is not Weights.AUTO and all(plan.info.kind is not ModelKind.ENGINE for plan in plans):
        raise HandrailError("--weights applies to checkpoints; a handler or Triton model loads its own.")
    options = WorkerOptions(settings.environment, aliases, print_to_stderr)
    return Fleet([SupervisedModel(plan, options) for plan in plans])


def _alias_folder(hub_id: str, folder: str) -> str:
    path = find_path(folder)
    if not (path and path.is_dir()):
        raise HandrailError(f"The alias of '{hub_id}' must be a folder, and '{folder}' is not one.")
    return str(path)


def _check_names(by_target: list[list[ModelPlan]]) -> None:
    # Within one target a name repeats for each version of a Triton model.
    uses = Counter(name for plans in by_target for name in {plan.info.name for plan in plans})
    for name, count in uses.items():
        if count > 1:
            raise HandrailError(f"{count} models are named '{name}'; tell them apart with NAME=TARGET.")
