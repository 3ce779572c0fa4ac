"""Tells whether a model's files have changed, from their sizes and times."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from handrail.targets.triton_models import VERSION

Fingerprint = frozenset[tuple[str, int, int]]  # of each file: its path in the folder, size and time

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def fingerprint(folder: Path) -> Fingerprint:
    return frozenset(_walk(folder, "", set()))


def of_version(files: Fingerprint, version: int) -> Fingerprint:
    """Without the folders of the other versions."""

    def belongs(path: str) -> bool:
        top = path.partition("/")[0]
        return top == str(version) or not VERSION.fullmatch(top)

    return frozenset(file for file in files if belongs(file[0]))


def drop_stale_bytecode(folder: Path, files: Fingerprint) -> None:
    """Python goes by whole seconds, so it would miss a quick edit that keeps a file's size."""
    for name, _, edited_ns in files:
        if name.endswith(".py"):
            source = folder / name
            with suppress(OSError):  # the folder may be read-only
                for bytecode in source.with_name("__pycache__").glob(f"{glob.escape(source.stem)}.*.pyc"):
                    if bytecode.stat().st_mtime_ns <= edited_ns:
                        bytecode.unlink()


def _walk(folder: Path, prefix: str, seen: set[tuple[int, int]]) -> Iterator[tuple[str, int, int]]:
    """Python writes __pycache__ when it loads the model, and an environment is too large to walk."""
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208 (only the names are wanted)
    except OSError:
        return
    is_environment = bool(prefix) and any(mark in names for mark in _ENVIRONMENT_MARKS)
    for name in names:
        if name.startswith(".") or name == "__pycache__":
            continue
        with suppress(OSError):  # a broken link, or a file deleted since
            facts = (path := folder / name).stat()
            if not path.is_dir():
                yield prefix + name, facts.st_size, facts.st_mtime_ns
            elif not is_environment and (facts.st_dev, facts.st_ino) not in seen:
                yield f"{prefix}{name}/", 0, 0
                yield from _walk(path, f"{prefix}{name}/", seen | {(facts.st_dev, facts.st_ino)})
