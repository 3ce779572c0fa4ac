"""What stays visible when a worker is given a /tmp of its own."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

TMP = Path("/tmp")

_NOT_PLACES = ("TMPDIR", "TEMP", "TMP", "OLDPWD")
# Where the caches lie when one of these is /tmp itself.
_CACHES_WITHIN = {"HF_HOME": ("hub",), "XDG_CACHE_HOME": ("huggingface", "torch"), "HOME": (".cache",)}


def paths_to_keep(
    model_folders: Iterable[str], python: str, environment: Mapping[str, str]
) -> dict[str, str]:
    """For paths under /tmp, outermost first, whether each is "shared", "read-only" or an "empty" folder."""
    folders = list(map(Path, model_folders))
    # In the Hub's cache, a model's files are links to another folder.
    links = [file for folder in folders for file in folder.rglob("*") if file.is_symlink()]
    pythons = [Path(python).parents[1], Path(python).resolve().parents[1], Path(__file__).parents[2]]
    shared = _under_tmp([*folders, *links, *pythons, *map(Path, sys.path), Path.cwd(), *_caches(environment)])
    kept = {path: "shared" for path in shared if shared.isdisjoint(path.parents)}
    # Any other variable may name a model, or just as well a place for the data of a request.
    values = [value for name, value in environment.items() if name not in _NOT_PLACES]
    named = _under_tmp(
        Path(part) for value in values for part in value.split(os.pathsep) if part.startswith("/")
    )
    for path in named - shared:
        is_scratch = _is_empty(path) and (shared | named).isdisjoint(path.parents)
        kept[path] = "empty" if is_scratch else "read-only"
        kept |= {inner: "shared" for inner in shared if path in inner.parents}
    return {str(path): kept[path] for path in sorted(kept)}


def _caches(environment: Mapping[str, str]) -> list[Path]:
    """One that does not exist yet is made, or each copy would download into its own."""
    caches: list[Path] = []
    for name, value in environment.items():
        if Path(value) == TMP:
            caches += [TMP / inner for inner in _CACHES_WITHIN.get(name, ())]
        elif ("CACHE" in name or name.endswith("HOME")) and TMP in Path(value).parents:
            caches.append(Path(value))
    for cache in caches:
        with suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
    return caches


def _under_tmp(paths: Iterable[Path]) -> set[Path]:
    spellings = {Path(spell(path)) for path in paths for spell in (os.path.abspath, os.path.realpath)}
    return {path for path in spellings if TMP in path.parents and os.access(path, os.F_OK)}


def _is_empty(path: Path) -> bool:
    try:
        return not any(path.iterdir())
    except OSError:
        return False
