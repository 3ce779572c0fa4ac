"""Gives back the threads and the memory that native libraries keep for later, where they allow it."""

import ctypes

_PROCESS = ctypes.CDLL(None)
_SOFTLY = 1  # omp_pause_soft


def release_openmp_threads() -> None:
    """End this thread's OpenMP team; the next kernel starts another.

    Once the teams of all threads outnumber the cores, OpenMP puts them to sleep between kernels, which slows
    decoding severalfold.
    """
    if hasattr(_PROCESS, "omp_pause_resource_all"):  # torch brings it
        _PROCESS.omp_pause_resource_all(_SOFTLY)


def trim_heap() -> None:
    """Packing leaves holes in glibc's heap that can be more than half as large as the copy."""
    if hasattr(_PROCESS, "malloc_trim"):
        _PROCESS.malloc_trim(0)
