"""Builds the CPU kernels. They are optional: without a compiler, Handrail computes with torch."""

import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = ["kernels/linear.c", "kernels/attention.c"]
# The compiler fuses no multiply and add by itself: it would do so differently for different tile sizes.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_SETS = {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": [*AVX512, "-mavx512vnni"]}
IS_X86 = platform.machine() == "x86_64"


class BuildKernels(build_ext):
    """Compiles the same sources once for each instruction set; the module chooses on import."""

    def build_extension(self, extension: Extension) -> None:
        extension.extra_objects = [
            compiled
            for name, flags in {"portable": [], **(X86_SETS if IS_X86 else {})}.items()
            for compiled in self.compiler.compile(
                KERNELS,
                output_dir=str(Path(self.build_temp, name)),
                macros=[("INSTRUCTION_SET", name)],
                extra_postargs=FLAGS + flags,
            )
        ]
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "handrail.engine.ops._kernels",
            sources=["kernels/module.c"],
            depends=[*KERNELS, *sorted(map(str, Path("kernels").glob("*.h")))],
            define_macros=[
                ("Py_LIMITED_API", "0x030B0000"),
                *([("HAVE_X86_KERNELS", "1")] if IS_X86 else []),
            ],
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
