"""Says why the Hugging Face Hub did not give a repository, and what to do about it."""

import errno
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from huggingface_hub import constants, errors, get_token

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.shortages import mentions_full_disk
from handrail.targets.hub.cache import Snapshot

_MOVE_CACHE = "set HF_HUB_CACHE to a folder elsewhere"


def explain_lookup(
    repo_id: str, revision: str | None, token: str | None, cause: Exception, cached: Snapshot | None
) -> HandrailError:
    """For a repository that could not even be listed."""
    if isinstance(cause, errors.GatedRepoError):
        return _gated(repo_id, token)
    message = f"'{repo_id}' is not a file or a folder, and "
    if cached:
        more = f" and {len(cached.missing) - 1} more" if cached.missing[1:] else ""
        message = f"The copy of '{repo_id}' in {cached.folder} lacks {cached.missing[0]}{more}, and "
    if isinstance(cause, errors.HFValidationError):
        message = f"'{repo_id}' is not a file, a folder or a Hub id."
    elif isinstance(cause, errors.RevisionNotFoundError):
        message += f"the Hub has no revision '{revision}' of it."
    elif isinstance(cause, errors.RepositoryNotFoundError):
        private = (
            "your token may not read it"
            if token or get_token()
            else "set HF_TOKEN to a token that may read it"
        )
        message += f"the Hub has no such model. Check the spelling; if it is private, {private}."
    elif isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        remedy = "Check the token in HF_TOKEN" if status in (401, 403) else "Try again later"
        message += f"the Hub answered with status {status}. {remedy}."
    elif isinstance(cause, errors.OfflineModeIsEnabled):
        message += "the Hub is not asked" if cached else "it is not in the Hub's cache"
        message += ". To download it, unset HF_HUB_OFFLINE."
    else:
        message += f"the Hub cannot be reached ({first_line(cause)}). Check the network, or give a folder."
    return HandrailError(message if cached else message + _suggest(repo_id), ErrorCode.NOT_FOUND)


def explain_download(repo_id: str, token: str | None, cause: Exception) -> HandrailError:
    if isinstance(cause, errors.GatedRepoError):
        return _gated(repo_id, token)
    failed, cache = f"Downloading '{repo_id}' failed", constants.HF_HUB_CACHE
    # By their words, as the Hub client's Rust half gives no error number.
    if mentions_full_disk(str(cause)):
        return HandrailError(
            f"{failed}: the disk that holds {cache} is full. Free some space, or {_MOVE_CACHE}.",
            ErrorCode.INTERNAL,
        )
    if isinstance(cause, OSError) and cause.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return HandrailError(f"{failed}: {cache} cannot be written ({cause.strerror}); {_MOVE_CACHE}.")
    return HandrailError(f"{failed}: {first_line(cause)}. Try again; the files that are whole are kept.")


def _gated(repo_id: str, token: str | None) -> HandrailError:
    page = f"{constants.ENDPOINT}/{repo_id}"
    if token or get_token():
        return HandrailError(
            f"'{repo_id}' is gated, and your token does not open it: accept its terms at {page} "
            "with the same account, or set HF_TOKEN to another token."
        )
    return HandrailError(
        f"'{repo_id}' is gated: accept its terms at {page}, then set HF_TOKEN or run `hf auth login`."
    )


def _suggest(text: str) -> str:
    """From the files beside it, and the models that have been downloaded."""
    known: list[str] = []
    with suppress(OSError, ValueError):
        folders = Path(constants.HF_HUB_CACHE).glob("models--*")
        known += [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]
        known += map(str, Path(text).parent.iterdir())
    close = get_close_matches(text, set(known) - {text}, n=1, cutoff=0.8)
    return f" Did you mean '{close[0]}'?" if close else ""


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
