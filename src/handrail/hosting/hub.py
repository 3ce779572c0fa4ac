"""Fetches a repository from the Hugging Face Hub into the usual cache."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path

_CODE_FILES = {"handler.py", "pipeline.py"}
_CHECKPOINT_SUFFIXES = (
    ".codes",
    ".jinja",
    ".json",
    ".model",
    ".py",
    ".safetensors",
    ".spm",
    ".txt",
    "README.md",
)
# The folders of extra chat templates and of sentence-transformers' modules, such as 1_Pooling.
_CHECKPOINT_FOLDERS = re.compile(r"(additional_chat_templates|\d+_\w+)/")


def download_repository(
    repo_id: str, revision: str | None = None, token: str | None = None, *, whole: bool = False
) -> Path:
    # Imported here: they are slow to load, and local targets do not need them.
    from huggingface_hub import HfApi, snapshot_download

    from handrail.hosting.hub_errors import explain_download, explain_lookup
    from handrail.hosting.hub_progress import follow_download

    try:
        files = HfApi().list_repo_files(repo_id, revision=revision, token=token)
    except Exception as error:  # which types mean "no network" depends on the Hub client's HTTP library
        if cached := cached_folder(repo_id, revision):
            return cached
        raise explain_lookup(repo_id, revision, token, error) from error
    patterns = None if whole else _files_to_fetch(files)
    download = partial(snapshot_download, repo_id, allow_patterns=patterns, revision=revision, token=token)
    try:
        return Path(follow_download(repo_id, lambda bars: download(tqdm_class=bars)))
    except Exception as error:
        raise explain_download(repo_id, token, error) from error


def list_repository(repo_id: str) -> list[str]:
    """Empty if the Hub does not tell and nothing is cached; a download says why."""
    from huggingface_hub import HfApi

    try:
        return HfApi().list_repo_files(repo_id)
    except Exception:
        return [file.name for file in cached.iterdir()] if (cached := cached_folder(repo_id)) else []


def holds_code(files: list[str]) -> bool:
    return any(file in _CODE_FILES or file.endswith("config.pbtxt") for file in files)


def _files_to_fetch(files: list[str]) -> list[str] | None:
    """Code may read any file of its own; a checkpoint often carries exports that are of no use here."""
    if holds_code(files):
        return None
    return [
        file
        for file in files
        if ("/" not in file or _CHECKPOINT_FOLDERS.match(file))
        and file.endswith(_CHECKPOINT_SUFFIXES)
        and not (file.endswith(".safetensors") and not Path(file).name.startswith(("model", "adapter_model")))
    ]


def cached_folder(repo_id: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):
        for file in ("config.json", "adapter_config.json", *_CODE_FILES):
            if isinstance(cached := try_to_load_from_cache(repo_id, file, revision=revision), str):
                return Path(cached).parent
    return None
