"""Packed matrices on disk, so that a second start only has to read them.

They are copied into huge pages and not mapped, so nothing that is done to a file can reach a running model.
"""

import hashlib
import inspect
import logging
import os
import queue
import shutil
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from handrail.core.shortages import is_disk_full
from handrail.core.version import __version__
from handrail.engine.ops import matrices, packing, quantise
from handrail.engine.ops.packing import PackedFormat, PackedMatrix

_HEADER = struct.Struct("<QB?16f")  # the checksum, the format, whether it has levels, and those


class WeightCache:
    """For one checkpoint in one format. A file that is missing, damaged or unwritable is only a miss."""

    def __init__(self, root: Path, key: str, limit_bytes: int) -> None:
        """`key` stands for the checkpoint's contents and the format. The limit is for all in `root`."""
        self._folder = root / _digest(key + _layout_version())
        self._limit_bytes = limit_bytes
        self._unwritten: queue.Queue[tuple[str, PackedMatrix]] = queue.Queue()
        self._writing = threading.Lock()
        with suppress(OSError):
            os.utime(self._folder)  # the one that was used longest ago is dropped first

    def read(self, name: str, allocate: Callable[[int], Tensor]) -> PackedMatrix | None:
        with suppress(OSError, ValueError, struct.error), (self._folder / _digest(name)).open("rb") as file:
            checksum, layout, has_levels, *levels = _HEADER.unpack(header := file.read(_HEADER.size))
            data = allocate(os.fstat(file.fileno()).st_size - _HEADER.size)
            if file.readinto(data.numpy().data) == len(data) and _checksum(header, data) == checksum:
                table = torch.tensor(levels, dtype=torch.float32) if has_levels else None
                return PackedMatrix(PackedFormat(layout), data, table)
        return None

    def write_later(self, name: str, matrix: PackedMatrix) -> None:
        """No start waits for the disk."""
        self._unwritten.put((name, matrix))
        threading.Thread(target=self._write_next, name="weight cache", daemon=True).start()

    def wait(self) -> None:
        self._unwritten.join()

    def _write_next(self) -> None:
        with self._writing:
            name, matrix = self._unwritten.get()
            try:
                if self._limit_bytes and self._make_room(_HEADER.size + len(matrix.data)):
                    self._write(name, matrix)
            except OSError as error:
                cause = (
                    f"the disk that holds {self._folder.parent} is full." if is_disk_full(error) else error
                )
                logging.getLogger("handrail").info("Packed weights are not cached: %s", cause)
                self._limit_bytes = 0
            finally:
                self._unwritten.task_done()

    def _write(self, name: str, matrix: PackedMatrix) -> None:
        levels = [0.0] * 16 if matrix.levels is None else matrix.levels.tolist()
        facts = (matrix.format, matrix.levels is not None, *levels)
        # In place: other workers write the same bytes, and a file that is not whole fails its checksum.
        with (self._folder / _digest(name)).open("wb") as file:
            file.write(_HEADER.pack(_checksum(_HEADER.pack(0, *facts), matrix.data), *facts))
            file.write(matrix.data.numpy().data)

    def _make_room(self, size: int) -> bool:
        """The cache takes at most half of the room that the disk would have without it."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folders = sorted(self._folder.parent.iterdir(), key=lambda folder: folder.stat().st_mtime)
        sizes = {folder: _measure(folder) for folder in folders}
        limit = min(self._limit_bytes, (sum(sizes.values()) + shutil.disk_usage(self._folder).free) // 2)
        if sizes[self._folder] + size > limit:
            return False
        for folder in folders:
            if folder != self._folder and sum(sizes.values()) + size > limit:
                shutil.rmtree(folder, ignore_errors=True)
                del sizes[folder]
        return True


@cache
def _layout_version() -> str:
    """Any change to the code that packs makes a new version, so none can be forgotten."""
    return _digest("".join([__version__, *map(inspect.getsource, (matrices, packing, quantise))]))


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _checksum(header: bytes, data: Tensor) -> int:
    """Of all but itself. A plain sum finds what a crash leaves, and is much quicker than a hash."""
    return (sum(header[8:]) + len(data) + int(data.numpy().view(np.uint64).sum())) % 2**64


def _measure(folder: Path) -> int:
    total = 0
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):  # another worker has just removed it
            total += file.stat().st_size
    return total
