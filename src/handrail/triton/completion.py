"""Runs a model's `auto_complete_config`, in a worker that is thrown away."""

from dataclasses import replace
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.core.specs import TritonSpec
from handrail.schemas.model_config import is_ensemble, parse_config
from handrail.supervisor.model import SupervisedModel
from handrail.supervisor.process import WorkerOptions
from handrail.targets.plan import ModelPlan
from handrail.triton.devices import Place
from handrail.triton.hooks import may_define_hook
from handrail.triton.planning import failing_the_load, with_config
from handrail.triton.support import check_supported


def may_have_hook(plan: ModelPlan) -> bool:
    assert isinstance(plan.spec, TritonSpec)
    return not plan.info.is_ensemble and may_define_hook(Path(plan.spec.file))


async def complete(plan: ModelPlan, options: WorkerOptions, place: Place) -> ModelPlan:
    assert isinstance(plan.spec, TritonSpec)
    name, spec = plan.info.name, replace(plan.spec, only_completes_config=True)
    options = replace(options, acceleration=None)
    worker = SupervisedModel(replace(plan, spec=spec), options)
    try:
        await worker.start(must_load=True)
        config_json = worker.details["config"]
    finally:
        worker.kill()
        await worker.stop()
    with failing_the_load(name, "after auto_complete_config, "):
        config = parse_config(config_json, name)
        if config["name"] != name or is_ensemble(config):
            raise HandrailError("it must not rename the model or make an ensemble of it")
        check_supported(config)
        return with_config(plan, place(config))
