"""Gives this process a /tmp of its own, in a Linux mount namespace. It must not have started a thread."""

import ctypes
import os
import socket
import sys
from pathlib import Path

from handrail.core.errors import ErrorCode
from handrail.core.events import Failure
from handrail.core.shortages import is_disk_full
from handrail.wire import codec

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
_LOCKED_FLAGS = 0x2 | 0x4 | 0x8  # nosuid, nodev and noexec, which statvfs numbers as mount does


def enter_private_tmp(descriptors: list[int], folder: str, kept: dict[str, str]) -> None:
    """`folder` becomes /tmp, and the `kept` paths of the old one show through; or the worker fails."""
    try:
        _replace_tmp(Path(folder), kept)
    except OSError as error:
        cause = f"copies need a private /tmp, and this system gives no mount namespace ({error.strerror})"
        remedy = "Run one copy, or pass --shared-tmp if the handler writes no fixed temporary path."
        if error.filename and is_disk_full(error):  # unshare gives the same number at its limit
            cause, remedy = "the disk that holds /tmp is full", "Free some space."
        with socket.socket(fileno=descriptors[-1]) as front:
            front.sendall(codec.encode(Failure(f"{cause}. {remedy}", ErrorCode.UNSUPPORTED)))
        sys.exit(1)


def _replace_tmp(folder: Path, kept: dict[str, str]) -> None:
    if sys.platform != "linux":
        raise OSError(0, "that needs Linux")
    working_folder = Path.cwd()
    _enter_namespace()
    # Without this the mounts would reach the front, which deletes `folder` with all that is in it.
    _mount(Path("none"), Path("/"), _MS_PRIVATE)
    for name, mode in kept.items():
        source, place = Path(name), folder / Path(name).relative_to("/tmp")
        if not place.exists():  # it does if it lies within an earlier one
            place.parent.mkdir(parents=True, exist_ok=True)
            (place.mkdir if source.is_dir() else place.touch)()
        if mode != "empty":
            _mount(source, place, _MS_BIND)
        if mode == "read-only":
            # A user namespace may not drop the flags that the mount came with.
            inherited = os.statvfs(source).f_flag & _LOCKED_FLAGS
            _mount(source, place, _MS_BIND | _MS_REMOUNT | _MS_RDONLY | inherited)
    _mount(folder, Path("/tmp"), _MS_BIND)
    os.chdir(working_folder)  # it may have been the old /tmp


def _enter_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _CLONE_NEWNS)
    except PermissionError:
        # Anyone may mount inside a user namespace of their own. In it, we stay who we were.
        _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _mount(source: Path, target: Path, flags: int) -> None:
    _call("mount", bytes(source), bytes(target), None, ctypes.c_ulong(flags | _MS_REC), None)


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
