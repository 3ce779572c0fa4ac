"""Fetches a repository from the Hugging Face Hub into the usual cache, or makes do with the copy there.

The Hub's client is imported late: it is slow to load, and local targets do not need it.
"""

import glob
import logging
import math
import uuid
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from handrail.system.threads import start_daemon
from handrail.targets.hub.cache import Snapshot, find_snapshot
from handrail.targets.hub.files import files_to_fetch

CACHED_TIMEOUT_S = 5.0  # with a whole copy at hand, the Hub's answer only tells of updates
UPDATE_SILENCE_S = 20.0  # for so long an update may stall, before that copy is served
LISTING_TIMEOUT_S = 60.0  # with no such copy; a large repository is listed in many pages


@dataclass(frozen=True, slots=True)
class Listing:
    commit: str
    files: list[str]


def download_repository(
    repo_id: str, revision: str | None = None, token: str | None = None, *, whole: bool = False
) -> Path:
    from huggingface_hub import errors, snapshot_download

    from handrail.targets.hub.errors import explain_download, explain_lookup, first_line
    from handrail.targets.hub.progress import follow_download

    cached, listing = find_snapshot(repo_id, revision, whole=whole), None
    spare = cached if cached and not cached.missing else None
    timeouts_s = (CACHED_TIMEOUT_S, UPDATE_SILENCE_S) if spare else (LISTING_TIMEOUT_S, math.inf)
    try:
        listing = look_up(repo_id, revision, token, cached)
        patterns = list(map(glob.escape, files_to_fetch(listing.files, whole=whole)))
        download = partial(
            snapshot_download, repo_id, revision=listing.commit, allow_patterns=patterns, token=token
        )
        folder = Path(follow_download(repo_id, lambda bars: download(tqdm_class=bars), *timeouts_s))
    except Exception as error:  # which types mean "no network" depends on the Hub client's HTTP library
        if spare:
            if not isinstance(error, errors.OfflineModeIsEnabled):
                logging.getLogger("handrail").warning(
                    "Using the cached copy of %s, which could not be updated: %s.", repo_id, first_line(error)
                )
            return spare.folder
        if listing:
            raise explain_download(repo_id, token, error) from error
        raise explain_lookup(repo_id, revision, token, error, cached) from error
    if not cached or cached.folder.name != listing.commit:
        # The cache's branch moves only now, so that an update that breaks off leaves the older copy in use.
        _move_branch(folder, revision or "main")
    return folder


def _move_branch(snapshot: Path, revision: str) -> None:
    """The client would ask the Hub again, with no deadline, and might be told of a later commit."""
    if revision == snapshot.name:
        return
    branch = snapshot.parents[1] / "refs" / revision
    draft = snapshot.parents[1] / f".{uuid.uuid4().hex}"  # other processes may be reading the branch
    with suppress(OSError):
        branch.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(snapshot.name)
        draft.replace(branch)


def look_up(repo_id: str, revision: str | None, token: str | None, cached: Snapshot | None) -> Listing:
    """One request with a deadline, where the client's own listing would retry, or wait for ever."""
    from huggingface_hub import HfApi, constants

    timeout_s = CACHED_TIMEOUT_S if cached and not cached.missing else constants.HF_HUB_ETAG_TIMEOUT
    ask = partial(HfApi().model_info, repo_id, revision=revision, token=token, timeout=timeout_s)
    answer = start_daemon("hub", ask)  # a socket's timeout does not cover a name server that is silent
    if not wait([answer], timeout_s).done:
        raise TimeoutError(f"no answer in {timeout_s:g} s")
    info = answer.result()
    if not info.sha:  # as from a proxy that answers in the Hub's place
        raise ValueError("the answer names no commit")
    return Listing(info.sha, [file.rfilename for file in info.siblings or ()])


def list_repository(repo_id: str) -> list[str]:
    """Empty if the Hub does not tell and nothing is cached; a download says why."""
    cached = find_snapshot(repo_id)
    try:
        return look_up(repo_id, None, None, cached).files
    except Exception:
        return cached.files if cached else []
