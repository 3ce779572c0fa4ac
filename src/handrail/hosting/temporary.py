"""What stays visible when a worker is given a /tmp of its own."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import handrail

TMP = Path("/tmp")

# These may name a folder that does not exist yet. Were it made in a private /tmp, each copy would download.
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TRANSFORMERS_CACHE", "XDG_CACHE_HOME")
_NOT_PLACES = ("TMPDIR", "TEMP", "TMP", "OLDPWD")


def paths_to_keep(model_folders: Iterable[str], python: str, environment: Mapping[str, str]) -> list[str]:
    """The models, the packages, the working directory and what variables name, if under /tmp; none nested."""
    for name in _CACHE_VARIABLES:
        if TMP in (cache := Path(environment.get(name, ""))).parents:
            with suppress(OSError):
                cache.mkdir(parents=True, exist_ok=True)
    folders = list(map(Path, model_folders))
    # In the Hub's cache, a model's files are links to another folder.
    links = [file for folder in folders for file in folder.rglob("*") if file.is_symlink()]
    values = [value for name, value in environment.items() if name not in _NOT_PLACES]
    named = [Path(part) for value in values for part in value.split(os.pathsep) if part.startswith("/")]
    pythons = [Path(python).parents[1], Path(python).resolve().parents[1], Path(handrail.__file__).parents[1]]
    paths = [*folders, *links, *named, *pythons, *map(Path, sys.path), Path.cwd()]
    spellings = {Path(spell(path)) for path in paths for spell in (os.path.abspath, os.path.realpath)}
    inside = {path for path in spellings if TMP in path.parents and os.access(path, os.F_OK)}
    return sorted(str(path) for path in inside if inside.isdisjoint(path.parents))
