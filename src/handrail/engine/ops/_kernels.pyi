from typing import TypeAlias

# `read_task` in kernels/module.c has the arguments.
_Call: TypeAlias = tuple[int | tuple[object, ...], ...]

def instruction_sets() -> tuple[str, ...]: ...
def run(
    instruction_set: int, threads: int, calls: tuple[_Call, ...], part_starts: bytes = ..., /
) -> None: ...
