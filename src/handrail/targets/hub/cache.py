"""What the Hub's cache holds of a repository, and whether that is enough to serve it with no network."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.targets.hub.files import essential_files, holds_code
from handrail.targets.weight_files import WEIGHTS_NAMES, find_weights, weight_files


@dataclass(frozen=True, slots=True)
class Snapshot:
    folder: Path
    files: list[str]  # the repository's, as far as they are known
    missing: list[str]


def find_snapshot(repo_id: str, revision: str | None = None, *, whole: bool = False) -> Snapshot | None:
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    try:
        folder = Path(snapshot_download(repo_id, revision=revision, local_files_only=True, allow_patterns=[]))
    except (ValueError, OSError):
        return None
    try:
        files = [file.path for file in get_cached_repo_tree(repo_id, revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:  # filled file by file, or by an older client
        files = [str(file.relative_to(folder)) for file in folder.rglob("*") if not file.is_dir()]
        if not (whole or holds_code(files)):
            files += _implied_files(folder)
    needed = [*essential_files(files, whole=whole), *_shards(folder)]
    return Snapshot(folder, files, sorted({file for file in needed if not (folder / file).exists()}))


def _implied_files(folder: Path) -> list[str]:
    """With no listing: every checkpoint and every adapter has a config and weights."""
    if (folder / "modules.json").exists() and not (folder / "config.json").exists():
        return []  # its modules are in folders of their own
    is_adapter = any(folder.glob("adapter_*"))
    config, stem = ("adapter_config.json", "adapter_model") if is_adapter else ("config.json", "model")
    return [config] if find_weights(folder, stem) else [config, WEIGHTS_NAMES[stem][0]]


def _shards(folder: Path) -> list[str]:
    with suppress(HandrailError, ValueError):  # an index that is missing is told by its own name
        return [str(file.relative_to(folder)) for file in weight_files(folder)]
    return []
