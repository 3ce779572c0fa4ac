"""Completes a config from `auto_complete_config` or an ONNX graph, in a worker that is thrown away."""

from dataclasses import replace
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.core.specs import TritonSpec, exported_file
from handrail.schemas.model_config import parse_config
from handrail.supervisor.model import SupervisedModel
from handrail.supervisor.process import WorkerOptions
from handrail.targets.plan import ModelPlan
from handrail.triton.devices import Place
from handrail.triton.exported import lacks_tensors
from handrail.triton.hooks import may_define_hook
from handrail.triton.planning import config_of, failing_the_load, with_config
from handrail.triton.support import check_supported


def may_be_incomplete(plan: ModelPlan) -> bool:
    assert isinstance(plan.spec, TritonSpec)
    if exported_file(plan.spec):
        return lacks_tensors(config_of(plan.info))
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
    with failing_the_load(name, "" if exported_file(spec) else "after auto_complete_config, "):
        config = parse_config(config_json, name)
        if config["name"] != name or config["backend"] != spec.backend:
            raise HandrailError("it must not rename the model, change its backend or make an ensemble of it")
        check_supported(config := place(config))
        return with_config(plan, config)
