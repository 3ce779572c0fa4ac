"""The model that Hugging Face's container would serve, given the same environment variables."""

import logging
from collections.abc import Mapping
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.targets.hub.download import download_repository
from handrail.targets.resolve import find_path

_CONTAINER_FOLDER = "/opt/huggingface/model"


def target_from_variables(variables: Mapping[str, str], aliases: dict[str, str]) -> str:
    given_folder, hub_id = variables.get("HF_MODEL_DIR"), variables.get("HF_MODEL_ID")
    folder = find_path(given_folder or _CONTAINER_FOLDER)
    if folder and not folder.is_dir():
        raise HandrailError(f"HF_MODEL_DIR must be a folder, and '{folder}' is not one.")
    if folder and any(folder.iterdir()):
        if hub_id:
            logging.getLogger("handrail").warning(
                "Serving what %s holds; empty it to fetch %s.", folder, hub_id
            )
        # With both set, keep the name that the model had when it was first downloaded.
        return f"{Path(hub_id).name}={folder}" if hub_id else str(folder)
    if not hub_id:
        if given_folder:
            raise HandrailError(
                f"HF_MODEL_DIR ('{given_folder}') is missing or empty, and HF_MODEL_ID is not set."
            )
        raise HandrailError("Say what to serve: give a TARGET, or set HF_MODEL_DIR or HF_MODEL_ID.")
    if hub_id in aliases:
        return hub_id
    token = variables.get("HF_HUB_TOKEN") or variables.get("HF_TOKEN") or None
    has_own_handler = bool(variables.get("HF_DEFAULT_PIPELINE_NAME"))
    snapshot = download_repository(hub_id, variables.get("HF_REVISION") or None, token, whole=has_own_handler)
    return f"{Path(hub_id).name}={_link(snapshot, Path(given_folder)) if given_folder else snapshot}"


def _link(snapshot: Path, folder: Path) -> Path:
    """Handlers hard-code this folder. Filling it only now means that a broken download leaves it empty."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for entry in snapshot.iterdir():
            (folder / entry.name).symlink_to(entry)
    except OSError as error:
        raise HandrailError(f"HF_MODEL_DIR ('{folder}') cannot be filled: {error.strerror}.") from error
    return folder.absolute()
