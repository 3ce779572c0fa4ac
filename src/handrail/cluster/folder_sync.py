"""Copies a folder from a listing of it and pieces of its files, into a cache on this node."""

import fcntl
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.system.caches import cache_folder

PIECE_BYTES = 32 * 2**20

_LEFT_OUT = frozenset([".cache", ".git", ".venv", "__pycache__"])


@dataclass(frozen=True, slots=True)
class FileEntry:
    name: str  # relative to the folder
    size: int | None = None  # None: a folder
    stamp: str = ""  # the hash of a file of one piece; of a larger one, its time
    is_executable: bool = False


Listing = tuple[FileEntry, ...]
Read = Callable[[Path, list[tuple[str, int]]], list[bytes]]  # a piece for each name and offset


def list_folder(folder: Path) -> Listing:
    """Links are followed, as every file in the Hub's cache is one."""
    return tuple(_walk(folder, Path(), ()))


def read_pieces(folder: Path, places: list[tuple[str, int]]) -> list[bytes]:
    pieces = []
    for name, offset in places:
        with (folder / name).open("rb") as file:
            file.seek(offset)
            pieces.append(file.read(PIECE_BYTES))
    return pieces


def sync_folder(folder: Path, listing: Listing, read: Read) -> Path:
    """The folder itself if this node has the same one, as on a shared volume. Otherwise a copy."""
    if os.access(folder, os.R_OK) and list_folder(folder) == listing:
        return folder
    cache = cache_folder("folders")
    whole = cache / hashlib.sha256(repr((folder.name, listing)).encode()).hexdigest()[:32]
    cache.mkdir(parents=True, exist_ok=True)
    with whole.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the replicas of one node share a copy
        if not whole.exists():
            partial = whole.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(mode=0o700)
            _copy(folder, listing, read, partial / folder.name)
            partial.rename(whole)
    return whole / folder.name


def _walk(root: Path, within: Path, outer: tuple[Path, ...]) -> Iterator[FileEntry]:
    outer = (*outer, (root / within).resolve())
    for path in sorted((root / within).iterdir()):
        if path.name in _LEFT_OUT or not os.access(path, os.R_OK):
            continue
        name, status = within / path.name, path.stat()
        if stat.S_ISDIR(status.st_mode) and path.resolve() not in outer:
            yield FileEntry(str(name))
            yield from _walk(root, name, outer)
        elif stat.S_ISREG(status.st_mode):
            is_small = status.st_size <= PIECE_BYTES
            stamp = hashlib.sha256(path.read_bytes()).hexdigest() if is_small else str(int(status.st_mtime))
            yield FileEntry(str(name), status.st_size, stamp, bool(status.st_mode & stat.S_IXUSR))


def _copy(folder: Path, listing: Listing, read: Read, copy: Path) -> None:
    copy.mkdir(exist_ok=True)
    for entry in listing:
        if entry.size is None:
            (copy / entry.name).mkdir()
        else:
            (copy / entry.name).touch(0o755 if entry.is_executable else 0o644)
    for places in _loads(listing):
        for (name, _), piece in zip(places, read(folder, places), strict=True):
            with (copy / name).open("ab") as file:
                file.write(piece)
    for entry in listing:
        if (entry.size or 0) > PIECE_BYTES:
            os.utime(copy / entry.name, (int(entry.stamp), int(entry.stamp)))
    if list_folder(copy) != listing:
        raise HandrailError(f"'{folder}' changed while it was copied to another node.", ErrorCode.UNAVAILABLE)


def _loads(listing: Listing) -> Iterator[list[tuple[str, int]]]:
    """Small files travel together."""
    places, load_bytes = [], 0
    for entry in listing:
        size = entry.size or 0
        for offset in range(0, size, PIECE_BYTES):
            places.append((entry.name, offset))
            if (load_bytes := load_bytes + size - offset) >= PIECE_BYTES:
                yield places
                places, load_bytes = [], 0
    if places:
        yield places
