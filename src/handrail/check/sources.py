"""Parses a model's file, and each file of its own that it imports."""

import ast
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from handrail.check.findings import Finding, Kind, Severity

_NEVER_TRUE = ("__name__ == '__main__'", "'__main__' == __name__", "TYPE_CHECKING", "typing.TYPE_CHECKING")
Import = ast.Import | ast.ImportFrom


@dataclass(slots=True)
class Sources:
    roots: Sequence[Path]  # the folders that the worker puts on sys.path
    trees: dict[Path, ast.Module] = field(default_factory=dict)
    faults: dict[Path, Finding] = field(default_factory=dict)

    def files_of(self, statement: Import, importer: Path) -> list[Path]:
        """The model's own files that this statement runs."""
        if isinstance(statement, ast.Import):
            names, roots = [alias.name for alias in statement.names], self.roots
        else:
            prefix = f"{statement.module}." if statement.module else ""
            names = [f"{prefix}{alias.name}" for alias in statement.names]
            roots = importer.parents[statement.level - 1 : statement.level] if statement.level else self.roots
        is_relative = isinstance(statement, ast.ImportFrom) and statement.level
        own = [
            name for name in names if is_relative or name.partition(".")[0] not in sys.builtin_module_names
        ]
        return [file for name in own for root in roots for file in _files_along(root, name)]


def imported_modules(statement: Import) -> list[str]:
    if isinstance(statement, ast.ImportFrom):
        return [statement.module or ""]
    return [alias.name for alias in statement.names]


def read_sources(entry: Path, roots: Sequence[Path]) -> Sources:
    sources, waiting = Sources(roots), [entry]
    while waiting:
        if (file := waiting.pop()) in sources.trees or file in sources.faults:
            continue
        if isinstance(tree := _parse(file), Finding):
            sources.faults[file] = tree
            continue
        sources.trees[file] = tree
        for node in ast.walk(tree):
            if isinstance(node, ast.If) and _is_never_true(node.test):
                node.body.clear()
        for node in ast.walk(tree):
            waiting += sources.files_of(node, file) if isinstance(node, Import) else ()
    return sources


def _is_never_true(test: ast.expr) -> bool:
    is_short = sum(1 for _ in ast.walk(test)) < 8  # unparsing recurses
    return is_short and ast.unparse(test) in _NEVER_TRUE


def _files_along(folder: Path, name: str) -> Iterator[Path]:
    for part in name.split("."):
        folder = folder / part[:200]  # a longer name is no file's, and pathlib would raise
        if (package := folder / "__init__.py").is_file():
            yield package
        elif (module := folder.with_name(f"{folder.name}.py")).is_file():
            yield module
            return


def _parse(file: Path) -> ast.Module | Finding:
    try:
        with warnings.catch_warnings(action="ignore"):
            # As bytes, so that Python itself handles a byte-order mark, a coding line and CRLF.
            tree = ast.parse(file.read_bytes(), str(file))
            compile(tree, str(file), "exec", dont_inherit=True)  # finds a stray `return`; nothing is run
    except SyntaxError as error:
        line, cause = error.lineno or 1, error.msg
    except OSError as error:
        line, cause = 1, error.strerror or "it does not open"
    except (ValueError, RecursionError, MemoryError) as error:
        line, cause = 1, str(error) or "it is nested too deeply"
    else:
        return tree
    problem = f"Python {sys.version_info.major}.{sys.version_info.minor} cannot read this: {cause}."
    return Finding(
        Kind.SYNTAX, Severity.ERROR, file, line, problem, "Mend it; the file is not checked further."
    )
