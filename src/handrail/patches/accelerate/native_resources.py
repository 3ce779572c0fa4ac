"""Gives back the threads that OpenMP keeps for later, where it allows that."""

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
