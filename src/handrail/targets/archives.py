"""Unpacks a tar archive so that nothing is written outside its folder."""

import asyncio
import os
import shutil
import tarfile
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.core.shortages import is_disk_full
from handrail.logs.lines import announce


async def unpack(archive: Path, folder: Path) -> None:
    announce(f"Unpacking {archive} into {folder}.")
    abandoned = threading.Event()
    work = asyncio.ensure_future(asyncio.to_thread(_unpack, archive, folder, abandoned))
    try:
        await asyncio.shield(work)
    except asyncio.CancelledError:
        abandoned.set()
        await asyncio.gather(work, return_exceptions=True)  # the caller is about to delete the folder
        raise


def _unpack(archive: Path, folder: Path, abandoned: threading.Event) -> None:
    folder.mkdir(parents=True)
    try:
        with tarfile.open(archive) as packed:
            for member in _checked(packed, os.path.realpath(folder)):
                if abandoned.is_set():
                    return
                _write(packed, member, folder)
    except (tarfile.TarError, EOFError, zlib.error, ValueError, OSError) as error:
        if is_disk_full(error):  # the archive is not at fault
            raise
        cause = str(error).partition("\n")[0].rstrip(":")
        raise HandrailError(f"{archive} cannot be unpacked as a tar archive: {cause}.") from error


def _checked(packed: tarfile.TarFile, root: str) -> Iterator[tarfile.TarInfo]:
    """Links come last, so no file is written through one.

    tarfile's own "data" filter will not do: the bin/python of a packed venv is a link to the system's.
    """
    links = []
    for member in packed:
        paths = [member.name, member.linkname] if member.islnk() else [member.name]
        if any(path.startswith("/") or ".." in Path(path).parts for path in paths):
            raise tarfile.TarError(f"'{member.name}' leads out of it")
        if member.issym():
            links.append(member)
        elif member.isfile() or member.isdir() or member.islnk():
            yield member
    for link in links:
        if not Path(os.path.realpath(Path(root, link.name).parent)).is_relative_to(root):
            raise tarfile.TarError(f"'{link.name}' leads out of it")
        yield link


def _write(packed: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    path = folder / member.name
    (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
    if member.issym():
        path.symlink_to(member.linkname)
    elif member.islnk():
        path.hardlink_to(folder / member.linkname)
    elif content := packed.extractfile(member):
        with content, path.open("wb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(member.mode & 0o755 | 0o600)
        os.utime(path, (member.mtime, member.mtime))  # or its bytecode would look stale
