"""The kernels as setup.py builds them for aarch64, run by qemu behind the extension module's interface."""

import os
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from handrail.engine.ops.native_tasks import ROW_TASK

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
ROOT = Path(__file__).parents[2]

# Optimising the portable kernels in full takes half a minute. The NEON kernels keep setup.py's flags.
HASTY_COMPILER = f"""#!/bin/sh
case "$*" in *INSTRUCTION_SET=portable*) exec {COMPILER} "$@" -Werror -Og;; esac
exec {COMPILER} "$@" -Werror
"""


def build_driver(folder):
    """Links kernel_driver.c with the objects that setup.py leaves in the folder."""
    compiler, driver = folder / "cc", folder / "driver"
    compiler.write_text(HASTY_COMPILER)
    compiler.chmod(0o755)
    subprocess.run(
        [sys.executable, "setup.py", "build_ext", "--build-temp", folder, "--build-lib", folder],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], "CC": str(compiler), "LDSHARED": f"{COMPILER} -shared"},
        check=True,
    )
    sources = [Path(__file__).with_name("kernel_driver.c"), *folder.glob("*/kernels/*.o")]
    flags = ["-O1", "-static", "-fopenmp", "-I", ROOT / "kernels"]
    subprocess.run([COMPILER, *flags, *sources, "-lm", "-o", driver], check=True)
    return driver


@contextmanager
def emulate(driver, cpu):
    command = [EMULATOR, "-cpu", cpu, driver]
    variables = {"PATH": os.environ["PATH"], "OMP_WAIT_POLICY": "passive"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as process:
        try:
            yield EmulatedKernels(process)
        finally:
            process.kill()


class EmulatedKernels:
    """Unlike the module, it does not check its arguments."""

    def __init__(self, process):
        self._process = process
        self._sets = tuple(process.stdout.readline().decode().split())

    def instruction_sets(self):
        return self._sets

    def run(self, instruction_set, threads, calls):
        for arguments, *linear_only in calls:
            if isinstance(arguments, int):
                [own] = linear_only
                self._call(
                    [arguments, instruction_set, threads, *own], own[-1 if arguments == ROW_TASK else -2 :]
                )
            elif linear_only:
                updates, routing = linear_only[0], linear_only[1] if linear_only[1:] else [0]
                flat = [value for buffers, *rows in updates for value in (*buffers, *rows)]
                written = [arguments[-1], *routing[5:]]
                self._call([0, instruction_set, threads, *arguments, len(updates), *flat, *routing], written)
            else:
                keys, values, result = arguments[9], arguments[10], arguments[-1]
                self._call([1, instruction_set, threads, *arguments], [keys, values, result])

    def _call(self, arguments, written):
        self._process.stdin.writelines(map(_encode, arguments))
        self._process.stdin.flush()
        for array in written:
            assert self._process.stdout.readinto(array) == array.nbytes, f"status {self._process.wait()}"


def _encode(argument):
    match argument:
        case None:
            return struct.pack("<q", -1)
        case int():
            return struct.pack("<q", argument)
        case float():
            return struct.pack("<d", argument)
        case _:
            return struct.pack("<q", argument.nbytes) + argument.tobytes()
