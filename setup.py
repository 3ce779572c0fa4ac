"""Builds the CPU kernels. They are optional: without a compiler, Handrail computes with torch."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = ["kernels/linear.c", "kernels/attention.c", "kernels/recurrence.c", "kernels/rows.c"]
# The compiler fuses no multiply and add by itself: it would do so differently for different tile sizes.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra"]
DEBUG = ["-Og", "-g"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
X86_SETS = {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI, "avx512_amd": [*VNNI, "-DSPARE_ADDERS"]}
GCC_11_SETS = {"avx_vnni": [*AVX2, "-mavxvnni"]}
# On ARM, GCC orders instructions before it shares out registers, and then runs out of them.
ARM_SETS = {"neon_dot": ["-march=armv8.2-a+dotprod", "-fno-schedule-insns"]}


def instruction_sets(compiler: object) -> dict[str, list[str]]:
    """Each set's flags, for the machine that the compiler builds for. kernels/sets.h asks it the same."""
    macros = []
    with suppress(OSError, AttributeError, subprocess.CalledProcessError):  # compiling will say what is wrong
        macros = subprocess.check_output([*compiler.compiler_so, "-dM", "-E", "-"], input=b"").split()
    if b"__x86_64__" in macros:
        is_recent = int(macros[macros.index(b"__GNUC__") + 1]) >= 11
        return {"portable": [], **X86_SETS, **(GCC_11_SETS if is_recent else {})}
    if b"__aarch64__" in macros and b"__linux__" in macros:
        return {"portable": [], **ARM_SETS}
    return {"portable": []}


class BuildKernels(build_ext):
    """Compiles the same sources once for each instruction set; the module chooses on import."""

    def build_extension(self, extension: Extension) -> None:
        def compile_set(name: str, flags: list[str]) -> list[str]:
            return self.compiler.compile(
                KERNELS,
                output_dir=str(Path(self.build_temp, name)),
                macros=[("INSTRUCTION_SET", name)],
                extra_postargs=FLAGS + flags + (DEBUG if self.debug else []),
            )

        sets = instruction_sets(self.compiler)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            compiled = pool.map(compile_set, sets, sets.values())
            extension.extra_objects = [file for files in compiled for file in files]
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "handrail.engine.ops._kernels",
            sources=["kernels/module.c"],
            depends=[*KERNELS, *sorted(map(str, Path("kernels").glob("*.h")))],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=FLAGS,
            extra_link_args=["-fopenmp"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
