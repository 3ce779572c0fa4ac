"""Loading and unloading models at a client's request."""

from collections.abc import Mapping

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.repository import Repository


async def load_model(repository: Repository, name: str, parameters: Mapping[str, object]) -> None:
    if any(key.startswith("file:") for key in parameters):
        message = "Handrail does not support uploading a model's files; put them in the repository."
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    _refuse_others(parameters, "config")
    config_json = parameters.get("config", "")
    if not isinstance(config_json, str):
        raise HandrailError("The parameter 'config' must be a string that holds the config's JSON.")
    await repository.load(name, config_json or None)


async def unload_model(repository: Repository, name: str, parameters: Mapping[str, object]) -> None:
    _refuse_others(parameters, "unload_dependents")
    with_dependents = parameters.get("unload_dependents", False)
    if not isinstance(with_dependents, bool):
        raise HandrailError("The parameter 'unload_dependents' must be a bool.")
    await repository.unload(name, with_dependents=with_dependents)


def _refuse_others(parameters: Mapping[str, object], known: str) -> None:
    for name in parameters:
        if name != known:
            raise HandrailError(f"There is no parameter '{name}'; this call takes only '{known}'.")
