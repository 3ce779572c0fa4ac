"""Code of the model's own that would run, and that cannot be read."""

import ast
from collections.abc import Iterator

from handrail.check.findings import Finding, Kind, Severity
from handrail.check.hazards.analysis import HazardAnalysis
from handrail.check.packages import is_installed
from handrail.check.sources import Import, imported_modules

REMEDY = "Write it as plain functions and imports, or serve without --overlap."
_RUNNING_TEXT = (
    "exec",
    "eval",
    "runpy.run_path",
    "runpy.run_module",
    "importlib.util.spec_from_file_location",
)
_IMPORTING = ("__import__", "importlib.import_module")


def find_hidden_code(analysis: HazardAnalysis) -> Iterator[Finding]:
    program = analysis.program
    for node in {**analysis.phases.loading, **analysis.phases.answering}:
        if cause := _cause(analysis, node):
            problem = f"{cause}, so nothing shows that requests stay apart."
            yield program.finding(node, Kind.HIDDEN_CODE, Severity.ERROR, problem, REMEDY)


def _cause(analysis: HazardAnalysis, node: ast.AST) -> str | None:
    program = analysis.program
    if isinstance(node, ast.Call) and (name := program.dotted(node)) in (*_RUNNING_TEXT, *_IMPORTING):
        modules = [text for text, _ in analysis.values.texts(node.args[0] if node.args else None)]
        if name in _RUNNING_TEXT or not modules or any(_is_own(analysis, module) for module in modules):
            return f"What {name}() runs cannot be read"
    elif isinstance(node, Import) and not program.sources.files_of(node, program.file(node)):
        own = (one for one in imported_modules(node) if _is_own(analysis, one))
        if module := next(own, None):
            return f"The model's module {module} is found only through a change to sys.path"
    return None


def _is_own(analysis: HazardAnalysis, module: str) -> bool:
    top = module.partition(".")[0]
    if not top.isidentifier() or is_installed(top):
        return False
    files = (file for pattern in (f"{top}.py", f"{top}/*.py") for file in analysis.code.folder.rglob(pattern))
    return any("site-packages" not in file.relative_to(analysis.code.folder).parts for file in files)
