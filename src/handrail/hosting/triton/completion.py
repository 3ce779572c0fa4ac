"""Runs a model's `auto_complete_config`, in a worker that is thrown away."""

import ast
import warnings
from dataclasses import replace
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.core.specs import TritonSpec
from handrail.hosting.plan import ModelPlan
from handrail.hosting.process import WorkerOptions
from handrail.hosting.supervisor import SupervisedModel
from handrail.hosting.triton.config import is_ensemble, parse_config
from handrail.hosting.triton.devices import Devices
from handrail.hosting.triton.repository import with_config
from handrail.hosting.triton.support import check_supported

_CLASS = "TritonPythonModel"
_HOOK = b"auto_complete_config"


def may_have_hook(plan: ModelPlan) -> bool:
    """False only if the source shows that there is none, which saves importing the model twice."""
    assert isinstance(plan.spec, TritonSpec)
    if plan.info.is_ensemble:
        return False
    try:
        source = Path(plan.spec.file).read_bytes()
        with warnings.catch_warnings(action="ignore"):  # the worker reports those of the user's code
            module = ast.parse(source)
    except (OSError, SyntaxError, ValueError, RecursionError):  # its own Python may yet read it
        return True
    classes = [node for node in module.body if isinstance(node, ast.ClassDef) and node.name == _CLASS]
    is_plain = len(classes) == 1 and _is_plain(classes[0]) and not _is_rebound(module, classes[0])
    return _HOOK in source or not is_plain


async def complete(plan: ModelPlan, options: WorkerOptions, devices: Devices) -> ModelPlan:
    assert isinstance(plan.spec, TritonSpec)
    name, spec = plan.info.name, replace(plan.spec, only_completes_config=True)
    worker = SupervisedModel(replace(plan, spec=spec), replace(options, acceleration=None))
    try:
        await worker.start()
        config_json = worker.details["config"]
    finally:
        worker.kill()
        await worker.stop()
    try:
        config = parse_config(config_json, name)
        if config["name"] != name or is_ensemble(config):
            raise HandrailError("it must not rename the model or make an ensemble of it")
        check_supported(config)
        return with_config(plan, devices.place(config))
    except HandrailError as error:
        raise HandrailError(f"'{name}' failed to load: after auto_complete_config, {error}.") from error


def _is_plain(node: ast.ClassDef) -> bool:
    inherits = any(ast.unparse(base) != "object" for base in node.bases)
    return not (inherits or node.keywords or node.decorator_list)


def _is_rebound(module: ast.Module, definition: ast.ClassDef) -> bool:
    """Whether something after the definition may replace the class or add to it."""
    later = module.body[module.body.index(definition) + 1 :]
    fields = (value for one in later for node in ast.walk(one) for _, value in ast.iter_fields(node))
    return any(value in (_CLASS, "*") for value in fields)
