"""Fetches a repository from the Hugging Face Hub into the usual cache, with progress."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError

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
    # Imported here: it is slow to load, and local targets do not need it.
    from huggingface_hub import HfApi, errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateProgress(tqdm):
        """Shows nothing for files that are already in the cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options, delay=0.5)  # type: ignore[no-untyped-call]

    try:
        files = HfApi().list_repo_files(repo_id, revision=revision, token=token)
    except errors.GatedRepoError as error:
        raise _gated(repo_id) from error
    except errors.HFValidationError as error:
        raise HandrailError(
            f"'{repo_id}' is not a file, a folder or a Hub id.", ErrorCode.NOT_FOUND
        ) from error
    except Exception as error:  # which types mean "no network" depends on the Hub client's HTTP library
        return _find_cached(repo_id, revision, error)
    try:
        options: dict[str, Any] = {"revision": revision, "token": token, "tqdm_class": LateProgress}
        return Path(
            snapshot_download(repo_id, allow_patterns=None if whole else _files_to_fetch(files), **options)
        )
    except errors.GatedRepoError as error:
        raise _gated(repo_id) from error
    except Exception as error:
        raise HandrailError(f"Downloading '{repo_id}' failed: {_first_line(error)}") from error


def _files_to_fetch(files: list[str]) -> list[str] | None:
    """Code may read any file of its own; a checkpoint often carries exports that are of no use here."""
    if _CODE_FILES.intersection(files) or any(file.endswith("config.pbtxt") for file in files):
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


def _find_cached(repo_id: str, revision: str | None, cause: Exception) -> Path:
    from huggingface_hub import errors

    if cached := cached_folder(repo_id, revision):
        return cached
    if isinstance(cause, errors.RevisionNotFoundError):
        reason = f"the Hub has no revision '{revision}' of it"
    elif isinstance(cause, errors.RepositoryNotFoundError):
        reason = "the Hub has no such model (a private one needs HF_TOKEN)"
    elif isinstance(cause, errors.HfHubHTTPError):
        reason = f"the Hub answered with status {cause.response.status_code}"
    else:
        reason = f"the Hub cannot be reached ({_first_line(cause)})"
    raise HandrailError(
        f"'{repo_id}' is not a file or a folder, and {reason}.", ErrorCode.NOT_FOUND
    ) from cause


def _gated(repo_id: str) -> HandrailError:
    return HandrailError(f"'{repo_id}' is gated: accept its terms on the Hub, then set HF_TOKEN.")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
