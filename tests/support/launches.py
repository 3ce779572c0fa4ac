"""Launches of Triton's kernels, and their compilation for a card that is not there."""

import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget


@dataclass(frozen=True)
class Pointer:
    """All that Triton reads of a tensor as it compiles."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self):
        return self.misalignment


@dataclass(frozen=True)
class Launch:
    kernel: str
    arguments: tuple
    options: tuple

    @classmethod
    def of(cls, kernel, arguments, options):
        def describe(value):
            return Pointer(value.dtype, value.data_ptr() % 16) if isinstance(value, torch.Tensor) else value

        return cls(
            f"{kernel.fn.__module__}:{kernel.fn.__name__}",
            tuple(map(describe, arguments)),
            tuple((name, describe(value)) for name, value in options.items()),
        )


def measure_shared_bytes(monkeypatch, launches, card):
    """Compiles each launch, in a new process: this one has Triton's interpreter in place of its compiler."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _pretend_driver, (card.capability,)) as pool:
        return dict(zip(launches, pool.map(_compile, launches), strict=True))


def _pretend_driver(capability):
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )


def _compile(launch):
    kernel = pkgutil.resolve_name(launch.kernel)
    try:
        compiled = kernel.warmup(*launch.arguments, grid=(1,), **dict(launch.options))
    except Exception as error:  # Triton's own cannot all be pickled
        raise AssertionError(f"{launch} does not compile") from error
    return compiled.metadata.shared
