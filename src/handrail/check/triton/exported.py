"""Checks the file of an ONNX or TorchScript model, and the package that runs it."""

import asyncio
import zipfile
from collections.abc import Iterator
from pathlib import Path

from handrail.check.findings import Finding, Kind, Severity
from handrail.check.packages import is_installed, read_packages
from handrail.core.errors import HandrailError
from handrail.core.specs import ONNX_BACKEND, TritonSpec
from handrail.supervisor.process import WorkerOptions
from handrail.system.installation import install_command
from handrail.targets.plan import ModelPlan
from handrail.triton.completion import complete
from handrail.triton.devices import Place
from handrail.triton.execution_env import execution_env_path
from handrail.triton.exported import unused_accelerators
from handrail.triton.planning import config_of


def read_export(plan: ModelPlan, place: Place, *, has_all_files: bool) -> ModelPlan:
    """Raises what loading would. An ONNX graph is read, which may complete the plan; nothing is run."""
    spec = plan.spec
    assert isinstance(spec, TritonSpec)
    package, extra = ("onnxruntime", "onnx") if spec.backend == ONNX_BACKEND else ("torch", "engine")
    brings_package = execution_env_path(plan) or read_packages(Path(spec.model_folder)).declares(package)
    if not (brings_package or is_installed(package)):
        remedy = f"install the '{extra}' extra ({install_command(extra)})"
        raise HandrailError(f"its backend needs the package {package}; {remedy}")
    if not has_all_files:
        return plan
    if spec.backend != ONNX_BACKEND:  # loading TorchScript may run its code
        _check_archive(Path(spec.file))
        return plan
    if brings_package or config_of(plan.info).get("model_operations", {}).get("op_library_filename"):
        return plan
    try:
        return asyncio.run(complete(plan, WorkerOptions(spec.name, print_to_stderr=True), place))
    except HandrailError as error:
        raise HandrailError(error.message.removeprefix(f"'{spec.name}' failed to load: ")) from error


def find_unused_options(plan: ModelPlan, config_file: Path) -> Iterator[Finding]:
    for name in unused_accelerators(config_of(plan.info)):
        problem = f"The accelerator '{name}' is not used: ONNX Runtime's own kernels compute the same."
        yield Finding(Kind.TARGET, Severity.NOTE, config_file, None, problem, "")


def _check_archive(file: Path) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                return
    except (OSError, zipfile.BadZipFile):
        pass
    raise HandrailError(
        f"'{file.name}' is not TorchScript, which torch.jit.save writes and torch.save does not"
    )
