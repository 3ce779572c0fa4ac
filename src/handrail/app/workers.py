"""How each model's workers are run: their number, their Python, their variables and their /tmp."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from handrail.check.startup import suggest_acceleration, vet_overlap
from handrail.core.errors import HandrailError
from handrail.core.model import ModelKind
from handrail.core.specs import Acceleration, EngineSpec, HandlerSpec, PipelineSpec, exported_file
from handrail.settings.options import ModelSettings
from handrail.supervisor.memory import MemoryPool
from handrail.supervisor.process import WorkerOptions
from handrail.supervisor.temporary import TMP
from handrail.system.cores import ENGINE_VARIABLES, usable_cores
from handrail.targets.plan import ModelPlan
from handrail.triton.planning import config_of


@dataclass(frozen=True, slots=True)
class WorkerPlanner:
    handler_uses: Counter[Path]  # one handler served under two names has two copies too
    finalize_s: float
    print_to_stderr: bool
    memory: MemoryPool = field(default_factory=MemoryPool)

    def options(self, plan: ModelPlan, settings: ModelSettings) -> WorkerOptions:
        """The aliases and the Python in `settings` have been located."""
        code, copies, folder = settings.code, count_copies(plan, settings), plan.code_folder
        uses = self.handler_uses[Path(plan.spec.file).resolve()] if isinstance(plan.spec, HandlerSpec) else 0
        has_private_tmp = copies * uses > 1 and not code.shared_tmp
        if has_private_tmp and folder and folder.resolve() == TMP:
            raise HandrailError(f"Each copy of '{plan.info.name}' gets its own /tmp; move it to a folder.")
        is_exported = exported_file(plan.spec) is not None
        is_code = folder is not None and not is_exported
        is_accelerated = code.accelerate and is_code
        if is_exported:  # its instances share the cores, as a handler's copies do
            copies = sum(group["count"] for group in config_of(plan.info)["instance_group"])
        has_engine = is_accelerated or isinstance(plan.spec, EngineSpec | PipelineSpec)
        return WorkerOptions(
            name=plan.info.name,
            environment=_variables(settings, copies, has_engine=has_engine or is_exported),
            aliases=settings.aliases,
            print_to_stderr=self.print_to_stderr,
            compat=code.compat and is_code,
            acceleration=Acceleration(settings.engine, code.overlap) if is_accelerated else None,
            python=code.python if folder else None,
            code_folder=folder,
            has_private_tmp=has_private_tmp,
            clean_up_s=self.finalize_s if plan.info.kind is ModelKind.TRITON else 0,
            queue=settings.queue,
            residency=settings.residency,
            memory=self.memory,
            check_load=vet_overlap if is_accelerated and code.overlap else None,
            advise=None if is_accelerated or is_exported else suggest_acceleration,
        )


def plan_workers(
    plans: list[ModelPlan], finalize_s: float, *, print_to_stderr: bool, memory_budget_bytes: int | None
) -> WorkerPlanner:
    uses = Counter(Path(plan.spec.file).resolve() for plan in plans if isinstance(plan.spec, HandlerSpec))
    return WorkerPlanner(uses, finalize_s, print_to_stderr, MemoryPool(memory_budget_bytes))


def count_copies(plan: ModelPlan, settings: ModelSettings) -> int:
    return settings.code.workers if plan.info.kind is ModelKind.HANDLER else 1


def _variables(settings: ModelSettings, copies: int, *, has_engine: bool) -> dict[str, str]:
    defaults: dict[str, str] = {}
    if has_engine and "OMP_WAIT_POLICY" not in {*os.environ, *settings.environment}:
        defaults |= ENGINE_VARIABLES
    threads = max(usable_cores() // copies, 1)
    if threads != os.cpu_count():  # with the whole machine, torch does better: it counts physical cores
        defaults["OMP_NUM_THREADS"] = str(threads)
    if token := settings.environment.get("HF_HUB_TOKEN", os.environ.get("HF_HUB_TOKEN")):
        defaults["HF_TOKEN"] = token  # in place of the login that Hugging Face's container makes
    if settings.code.reload:  # bytecode looks fresh after a second edit of the same size within a second
        defaults["PYTHONDONTWRITEBYTECODE"] = "1"
    return {name: value for name, value in defaults.items() if name not in os.environ} | settings.environment
