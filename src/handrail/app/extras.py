"""Refuses what needs an extra that is missing, before any weights are fetched."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.settings.options import ModelSettings
from handrail.system.installation import install_command
from handrail.targets.hub.download import list_repository
from handrail.targets.hub.files import holds_code
from handrail.targets.resolve import find_locally, holds_checkpoint
from handrail.targets.triton_models import Location


def lacks_engine(settings: ModelSettings) -> bool:
    """A worker has the server's packages, unless it is given a path of its own."""
    return "PYTHONPATH" not in settings.environment and not (find_spec("torch") and find_spec("transformers"))


def refuse_if_engine_needed(location: str, settings: ModelSettings, variables: Mapping[str, str]) -> None:
    """What cannot be told from the names of its files is left for the load to find."""
    path = find_locally(location, settings.aliases)
    files = _local_files(path) if path else list_repository(location)
    if holds_code(files) or (path and path.suffix == ".py") or variables.get("HF_DEFAULT_PIPELINE_NAME"):
        if settings.code.accelerate and not (settings.code.python or _brings_packages(path, files)):
            raise _missing("--accelerate")
    elif holds_checkpoint(files) and not (path and Location(path).scan()):
        raise _missing(f"'{location}' is a checkpoint, which")


def require_ray() -> None:
    if not (find_spec("ray") and find_spec("fastapi")):
        raise HandrailError(f"--ray needs the extra of that name: {install_command('ray')}")


def _local_files(path: Path) -> list[str]:
    folder = path if path.is_dir() else path.parent
    patterns = ("*", "*/config.pbtxt", "*/requirements.txt") if path.is_dir() else ("requirements.txt",)
    return [str(file.relative_to(folder)) for pattern in patterns for file in folder.glob(pattern)]


def _brings_packages(path: Path | None, files: list[str]) -> bool:
    def may_name_environment(config: str) -> bool:
        try:
            return path is None or b"EXECUTION_ENV_PATH" in (path / config).read_bytes()
        except OSError:
            return True

    return any(
        file.endswith("requirements.txt") or (file.endswith("config.pbtxt") and may_name_environment(file))
        for file in files
    )


def _missing(subject: str) -> HandrailError:
    message = (
        f"{subject} needs torch and transformers. Install the 'engine' extra: {install_command('engine')}"
    )
    return HandrailError(message, ErrorCode.UNSUPPORTED)
