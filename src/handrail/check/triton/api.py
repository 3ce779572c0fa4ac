"""The code's use of `triton_python_backend_utils`. That module is read too, not imported: it needs NumPy."""

import ast
import difflib
import importlib.util
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from handrail.check.analysis import CodeAnalysis
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.program import Program, argument, bindings, last_name

_MODULE = "triton_python_backend_utils"


def api_name(program: Program, node: ast.AST) -> str | None:
    """`Logger.log` for `pb_utils.Logger.log`, also through an import by name or a variable."""
    for meant in (node, *program.assigned(node)):
        if isinstance(meant, ast.Name | ast.Attribute) and program.is_library(meant):
            module, _, name = program.dotted(meant).partition(".")
            return name if module == _MODULE else None
    if isinstance(node, ast.Attribute) and (holder := api_name(program, node.value)):
        return f"{holder}.{node.attr}"
    return None


def api_calls(program: Program, *names: str) -> list[ast.Call]:
    calls = [call for call in program.nodes(ast.Call) if api_name(program, call.func) in names]
    return sorted(calls, key=lambda call: (call.lineno, call.col_offset))


def find_api_faults(analysis: CodeAnalysis) -> Iterator[Finding]:
    program = analysis.program
    for node, name in _mentions(program):
        holder, _, member = name.rpartition(".")
        known = _members().get(holder)
        if (
            known is not None
            and member not in known
            and not (member.startswith("__") or _is_tried(program, node))
        ):
            problem = f"{_MODULE} has no {name}."
            yield program.finding(node, Kind.TRITON_API, Severity.ERROR, problem, suggest(member, known))
    for call in api_calls(program, "load_model"):
        if (files := argument(call, 2, "files")) and not isinstance(files, ast.Constant):
            problem = "Handrail does not support load_model's files."
            yield program.finding(
                call, Kind.TRITON_API, Severity.ERROR, problem, "Put them in the repository."
            )
    for call in api_calls(program, "TritonError"):
        if isinstance(program.parents[call], ast.Raise):
            problem = (
                "TritonError is not an exception, so raising it gives a TypeError in place of its message."
            )
            remedy = "Raise TritonModelException, or pass this as a response's error."
            yield program.finding(call, Kind.TRITON_API, Severity.WARNING, problem, remedy)


def suggest(name: str, known: Collection[str]) -> str:
    """A sentence that names the nearest of `known`; empty if none is near."""
    by_lower = {one.lower(): one for one in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f"Did you mean {by_lower[nearest[0]]}?" if nearest else ""


def _mentions(program: Program) -> Iterator[tuple[ast.AST, str]]:
    for statement in program.nodes(ast.ImportFrom):
        if statement.module == _MODULE and not program.sources.files_of(statement, program.file(statement)):
            yield from ((alias, alias.name) for alias in statement.names if alias.name != "*")
    for node in program.nodes(ast.Attribute):
        is_direct = isinstance(node.ctx, ast.Load) and not program.assigned(node)
        if is_direct and (name := api_name(program, node)):
            yield node, name


def _is_tried(program: Program, node: ast.AST) -> bool:
    """Whether the code allows for the name to be absent, or only annotates with it."""
    for parent, child in program.ancestors(node):
        if isinstance(parent, ast.If | ast.IfExp) and "hasattr" in map(last_name, ast.walk(parent.test)):
            return True
        caught = (one.type for one in getattr(parent, "handlers", ()) if one.type)
        if {"AttributeError", "ImportError"} & {last_name(part) for one in caught for part in ast.walk(one)}:
            return True
        if child in (getattr(parent, "annotation", None), getattr(parent, "returns", None)):
            return program.imports("__future__") or isinstance(parent, ast.AnnAssign)
    return False


@cache
def _members() -> dict[str, frozenset[str]]:
    """The names in the module, under "", and in each of its classes."""
    spec = importlib.util.find_spec(_MODULE)
    assert spec
    assert spec.origin
    found = {}
    for file in Path(spec.origin).parent.glob("*.py"):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and not node.bases:
                names = [last_name(target) for member in node.body for target, _ in bindings(member)]
                found[node.name] = frozenset([*names, *(getattr(member, "name", "") for member in node.body)])
            elif isinstance(node, ast.Assign) and last_name(node.targets[0]) == "__all__":
                found[""] = frozenset(ast.literal_eval(node.value))
    return found
