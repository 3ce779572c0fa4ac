"""How much memory groups of processes hold."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def group_memory(group_ids: Iterable[int]) -> dict[int, int]:
    """Bytes by group; 0 without /proc. The kernel walks every page table for this, so call it on a thread.

    A page that several processes share, of a library or of mapped weights, is divided among them, so the
    figures can be summed.
    """
    totals = dict.fromkeys(group_ids, 0)
    for folder in Path("/proc").glob("[0-9]*") if totals else ():
        with suppress(OSError):  # it has just ended
            if (group_id := os.getpgid(int(folder.name))) in totals:
                totals[group_id] += _proportional_bytes(folder)
    return totals


def _proportional_bytes(folder: Path) -> int:
    with suppress(OSError):  # a process may hide its pages, and a sandbox may lack the file
        if match := re.search(rb"^Pss: +(\d+) kB", (folder / "smaps_rollup").read_bytes(), re.MULTILINE):
            return int(match[1]) * 1024
    return int((folder / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
