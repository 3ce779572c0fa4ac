"""How each model's workers are run: their number, their Python, their variables and their /tmp."""

import os
from collections import Counter
from pathlib import Path

from handrail.app.settings import Settings
from handrail.core.errors import HandrailError
from handrail.core.model import ModelKind
from handrail.core.specs import Acceleration, HandlerSpec
from handrail.hosting.environments import find_python
from handrail.hosting.plan import ModelPlan
from handrail.hosting.process import WorkerOptions
from handrail.hosting.supervisor import SupervisedModel
from handrail.hosting.temporary import TMP


def supervise(
    plans: list[ModelPlan], settings: Settings, aliases: dict[str, str], *, print_to_stderr: bool
) -> list[SupervisedModel]:
    code = settings.code
    python = None if code.python is None else find_python(code.python)
    # One handler served under two names has two copies too.
    uses = Counter(Path(plan.spec.file).resolve() for plan in plans if isinstance(plan.spec, HandlerSpec))
    models = []
    for plan in plans:
        copies = code.workers if plan.info.kind is ModelKind.HANDLER else 1
        is_copied = isinstance(plan.spec, HandlerSpec) and copies * uses[Path(plan.spec.file).resolve()] > 1
        folder = plan.code_folder
        options = WorkerOptions(
            name=plan.info.name,
            environment=_variables(settings, copies),
            aliases=aliases,
            print_to_stderr=print_to_stderr,
            compat=code.compat and folder is not None,
            acceleration=Acceleration(settings.engine, code.overlap) if code.accelerate and folder else None,
            python=python if folder else None,
            code_folder=folder,
            has_private_tmp=is_copied and not code.shared_tmp,
        )
        if options.has_private_tmp and folder and folder.resolve() == TMP:
            raise HandrailError(f"Each copy of '{plan.info.name}' gets its own /tmp; move it to a folder.")
        models.append(SupervisedModel(plan, options, copies))
    return models


def _variables(settings: Settings, copies: int) -> dict[str, str]:
    defaults = {}
    if copies > 1:  # or each copy's torch would take every core
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        defaults["OMP_NUM_THREADS"] = str(max(cores // copies, 1))
    if token := settings.environment.get("HF_HUB_TOKEN", os.environ.get("HF_HUB_TOKEN")):
        defaults["HF_TOKEN"] = token  # in place of the login that Hugging Face's container makes
    if settings.code.reload:  # bytecode looks fresh after a second edit of the same size within a second
        defaults["PYTHONDONTWRITEBYTECODE"] = "1"
    return {name: value for name, value in defaults.items() if name not in os.environ} | settings.environment
