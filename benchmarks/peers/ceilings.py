"""Measures the most that this machine can read and compute."""

import os
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import IS_HELD_TO_AVX2
from benchmarks.peers.rows import Cost


def measure_ceilings(earlier: Cost | None) -> Cost | None:
    """What fits in one second, of each kind alone. Other work can only lower it, so the best is kept."""
    source, compiler = Path(__file__).with_suffix(".c"), os.environ.get("CC", "cc")
    with TemporaryDirectory() as folder:
        probe, target = Path(folder, "probe"), "-march=haswell" if IS_HELD_TO_AVX2 else "-march=native"
        try:
            subprocess.run([compiler, "-O3", target, "-fopenmp", source, "-o", probe], check=True)
            rates = map(float, subprocess.check_output([probe]).split())
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"The machine's ceilings were not measured: {error}", file=sys.stderr)
            return earlier
    return Cost(*(map(max, rates, astuple(earlier)) if earlier else rates))
