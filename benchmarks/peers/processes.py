"""The child processes: servers, and the drivers that hold the engines."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from benchmarks.harness import IS_HELD_TO_AVX2
from benchmarks.peers.drivers.jobs import THREADS
from benchmarks.peers.rows import OURS, SideError
from handrail.system.cores import ENGINE_VARIABLES

LLAMA, OPENVINO, TRANSFORMERS = "llama.cpp", "OpenVINO", "transformers"
NOT_INSTALLED = "not installed; see benchmarks/install_peers.sh"

_ROOT = Path(__file__).parents[2]
_VARIABLES = {
    "OMP_NUM_THREADS": str(THREADS),
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # or every start would be timed with its compilation
}
if IS_HELD_TO_AVX2:
    _VARIABLES |= {"OV_CPU_MAX_ISA": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}  # OpenVINO fails with only one


@dataclass(frozen=True, slots=True)
class Child:
    process: subprocess.Popen[str]
    log: IO[bytes]

    def failure(self) -> SideError:
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines() or [""]
        print(*lines[-20:], sep="\n", file=sys.stderr)
        return SideError(f"it exited with status {self.process.wait()}: {lines[-1]}")


@contextmanager
def running(
    command: Sequence[object], variables: Mapping[str, str], *, is_piped: bool = False
) -> Iterator[Child]:
    with tempfile.TemporaryFile("a+b") as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=_ROOT,
            env={**os.environ, **_VARIABLES, **variables},
            stdin=subprocess.PIPE if is_piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE if is_piped else log,
            stderr=log,
            text=True,
        )
        try:
            yield Child(process, log)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=30)
            process.kill()


class Drivers:
    """Starts each engine's driver with its first job, and again if a job has ended it."""

    def __init__(self, peers: Path, stack: ExitStack) -> None:
        self._peers, self._stack = peers, stack
        self._children: dict[str, Child] = {}

    def ask(self, name: str, job: str, **arguments: object) -> dict[str, Any]:
        if name not in self._children:
            self._children[name] = self._stack.enter_context(running(*self._command(name), is_piped=True))
        process = self._children[name].process
        assert process.stdin is not None
        assert process.stdout is not None
        print(json.dumps({"job": job, **arguments}, default=str), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            raise self._children.pop(name).failure()
        return dict(json.loads(line))

    def _command(self, name: str) -> tuple[list[object], dict[str, str]]:
        home = self._peers / name.lower()
        python = sys.executable if name in (OURS, TRANSFORMERS) else home / "bin/python"
        command: list[object] = [
            python,
            "-m",
            f"benchmarks.peers.drivers.{name.lower().removesuffix('.cpp')}",
        ]
        if name != LLAMA:
            return command, ENGINE_VARIABLES if name == OURS else {}  # as its server sets them
        build = home / ("build-avx2" if IS_HELD_TO_AVX2 else "build")
        libraries = dict.fromkeys(("LLAMA_CPP_LIB_PATH", "MTMD_CPP_LIB"), str(build / "bin"))
        return command, {"PYTHONPATH": str(home / "source"), **libraries}
