"""The Python that a config's EXECUTION_ENV_PATH names."""

import asyncio
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.hosting.environments import find_python, unpacked
from handrail.hosting.plan import ModelPlan
from handrail.hosting.triton.repository import config_of

PARAMETER = "EXECUTION_ENV_PATH"
_MODEL_FOLDER = "$$TRITON_MODEL_DIRECTORY"


def execution_env_path(plan: ModelPlan) -> Path | None:
    """None if the config names none. A relative path starts at the server's working folder."""
    parameter = config_of(plan.info)["parameters"].get(PARAMETER)
    if parameter is None:
        return None
    return Path(parameter["string_value"].replace(_MODEL_FOLDER, str(plan.code_folder), 1))


async def execution_python(plan: ModelPlan) -> str | None:
    if (path := execution_env_path(plan)) is None:
        return None
    try:
        if not (path.parts and path.exists()):
            raise HandrailError(f"{PARAMETER} names '{path}', which does not exist.")
        folder = path if path.is_dir() else await unpacked(path)
        return await asyncio.to_thread(find_python, str(folder.absolute()), PARAMETER)
    except (HandrailError, OSError) as error:
        raise HandrailError(f"'{plan.info.name}' failed to load: {error}") from error
