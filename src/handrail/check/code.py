"""Runs every rule over one handler or Triton model."""

import ast
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from handrail.check import cuda, imports, models, outdated, requests, state
from handrail.check.analysis import CodeAnalysis
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.flow import RequestFlow
from handrail.check.machine import Conditions
from handrail.check.packages import Packages, read_packages
from handrail.check.program import Function, Program, last_name, parameters
from handrail.check.sources import Sources, read_sources
from handrail.check.values import ValueResolver
from handrail.core.specs import HandlerSpec, TritonSpec

Rule = Callable[[CodeAnalysis], Iterable[Finding]]

TRITON_CLASS = "TritonPythonModel"
LOADING_HOOKS = ("__init__", "initialize", "auto_complete_config")
_RULES = (
    imports.find_missing_imports,
    imports.find_undeclared_needs,
    cuda.find_cuda,
    outdated.find_outdated_calls,
    models.find_model_faults,
    state.find_fixed_paths,
    state.find_shared_state,
    requests.find_returned_errors,
    requests.find_client_urls,
)
_PLAIN_BASES = ("ABC", "object")


@dataclass(frozen=True, slots=True)
class ModelCode:
    file: Path
    class_name: str
    folder: Path  # the model's
    hub_id: str | None = None  # set if the folder is a copy without the weights

    @classmethod
    def of(cls, spec: HandlerSpec | TritonSpec, hub_id: str | None = None) -> "ModelCode":
        class_name = spec.class_name if isinstance(spec, HandlerSpec) else TRITON_CLASS
        return cls(Path(spec.file), class_name, Path(spec.model_folder), hub_id)

    @property
    def answering_method(self) -> str:
        return "execute" if self.class_name == TRITON_CLASS else "__call__"

    def read(self) -> Sources:
        return read_sources(self.file, list(dict.fromkeys([self.folder, self.file.parent])))

    def in_order(self, findings: Iterable[Finding]) -> list[Finding]:
        return sorted(
            dict.fromkeys(findings), key=lambda one: (one.file != self.file, one.file, one.line or 0)
        )


def check_code(code: ModelCode, conditions: Conditions, extra_rules: Iterable[Rule] = ()) -> list[Finding]:
    """In the order of files and lines."""
    sources = code.read()
    findings = list(sources.faults.values())
    if code.file in sources.trees:
        try:
            analysis = analyse(code, sources, conditions, read_packages(code.folder))
            findings.extend(_missing_entry(code, analysis))
            for rule in (*_RULES, *extra_rules):
                findings.extend(rule(analysis))
        except RecursionError:
            problem, remedy = "This code nests too deeply to be checked in full.", "Try it with handrail run."
            findings.append(Finding(Kind.SYNTAX, Severity.WARNING, code.file, None, problem, remedy))
    return code.in_order(findings)


def analyse(code: ModelCode, sources: Sources, conditions: Conditions, packages: Packages) -> CodeAnalysis:
    lineage = _lineage(code, sources)
    methods = [member for cls in lineage for member in cls.body if isinstance(member, Function)]
    hooks = [one for one in methods if one.name in (*LOADING_HOOKS, "finalize", code.answering_method)]
    # A library's class may call any method of ours, as a torch module calls forward().
    program = Program(sources, methods if has_unseen_base(lineage) else hooks)
    entry = next((one for one in methods if one.name == code.answering_method), None)
    built = next((one for one in methods if one.name == "__init__"), None)
    folder_name = next(iter(parameters(built)), None) if built else None
    values = ValueResolver(program, conditions.machine, code.folder, folder_name)
    flow = RequestFlow(program, entry)
    return CodeAnalysis(code.folder, code.hub_id, program, values, flow, packages, conditions, lineage, entry)


def _lineage(code: ModelCode, sources: Sources) -> list[ast.ClassDef]:
    """The class that is served, then those of its ancestors that are the model's own."""
    trees = reversed(sources.trees.values())  # so that the entry's file has the last word
    classes = {node.name: node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    names, found = [_real_name(code.class_name, sources.trees[code.file]) or ""], []
    for name in names:
        if name in classes and classes[name] not in found:
            found.append(classes[name])
            names.extend(last_name(base) for base in classes[name].bases)
    return found


def _real_name(name: str, tree: ast.Module) -> str | None:
    """What the file calls the thing that it offers under this name; None if it offers none."""
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef() | ast.FunctionDef() if node.name == name:
                return name
            case ast.alias() if name == (node.asname or node.name):
                return node.name
            case ast.Assign(targets=targets, value=value) if name in map(last_name, targets):
                return last_name(value)
    return name if any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree)) else None


def has_unseen_base(lineage: list[ast.ClassDef]) -> bool:
    known = {*_PLAIN_BASES, *(cls.name for cls in lineage)}
    return any(last_name(base) not in known for cls in lineage for base in cls.bases)


def _missing_entry(code: ModelCode, analysis: CodeAnalysis) -> Iterator[Finding]:
    program, lineage, method = analysis.program, analysis.lineage, code.answering_method
    if analysis.entry:
        return
    if _real_name(code.class_name, program.sources.trees[code.file]) is None:
        problem = f"This file defines no class {code.class_name}."
        remedy = f"Give that name to the class whose {method} answers a request."
        yield Finding(Kind.ENTRY_POINT, Severity.ERROR, code.file, 1, problem, remedy)
    elif lineage and not (has_unseen_base(lineage) or (None, method) in program.assignments):
        problem = f"{code.class_name} has no {method} method."
        remedy = f"Add def {method}(self, {'data' if method == '__call__' else 'requests'})."
        yield program.finding(lineage[0], Kind.ENTRY_POINT, Severity.ERROR, problem, remedy)
