"""The Python that a config's EXECUTION_ENV_PATH names."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.schemas.model_config import Config
from handrail.targets.environments import find_python, unpacked
from handrail.targets.plan import ModelPlan

PARAMETER = "EXECUTION_ENV_PATH"
_MODEL_FOLDER = "$$TRITON_MODEL_DIRECTORY"


def execution_env_path(plan: ModelPlan) -> Path | None:
    """None if the config names none. A relative path starts at the server's working folder."""
    if (given := _given(json.loads(plan.info.config_json or ""))) is None:
        return None
    return Path(given.replace(_MODEL_FOLDER, str(plan.code_folder), 1))


async def execution_python(plan: ModelPlan) -> str | None:
    if (path := execution_env_path(plan)) is None:
        return None
    if not path.exists():
        raise HandrailError(f"{PARAMETER} names '{path}', which does not exist; --python overrides it.")
    folder = path if path.is_dir() else _top_of(await unpacked(path))
    if not (folder / "bin/python").exists():
        raise HandrailError(f"{PARAMETER} names '{path}', which has no working bin/python.")
    return await asyncio.to_thread(find_python, str(folder.absolute()), PARAMETER)


def check_sent_environment(sent: Config, read_own: Callable[[], Config]) -> None:
    """Or a load request could run any Python on the machine, and unpack any archive."""
    if (given := _given(sent)) is None:
        return
    is_inside = given.startswith(f"{_MODEL_FOLDER}/") and ".." not in given.split("/")
    if not is_inside and given != _given(read_own()):
        raise HandrailError(
            f"a config that is sent may set {PARAMETER} only as the model's own does, "
            f"or to a path under {_MODEL_FOLDER}"
        )


def _given(config: Config) -> str | None:
    parameter = config["parameters"].get(PARAMETER)
    return None if parameter is None else str(parameter["string_value"])


def _top_of(folder: Path) -> Path:
    """conda-pack packs what is in an environment's folder, and a plain tar often the folder itself."""
    children = list(folder.iterdir())
    return children[0] if len(children) == 1 and (children[0] / "bin").is_dir() else folder
