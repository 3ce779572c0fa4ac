"""One model's code, and all that the rules know about it."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from handrail.check.findings import Finding, Kind, Severity
from handrail.check.flow import RequestFlow
from handrail.check.machine import Conditions
from handrail.check.packages import Packages, read_packages
from handrail.check.program import Function, Program, last_name, parameters
from handrail.check.sources import Sources, read_sources
from handrail.check.values import ValueResolver
from handrail.core.specs import HandlerSpec, TritonSpec

LOADING_HOOKS = ("__init__", "initialize", "auto_complete_config")
_TRITON_CLASS = "TritonPythonModel"
_PLAIN_BASES = ("ABC", "object")


@dataclass(frozen=True)
class ModelCode:
    file: Path
    class_name: str
    folder: Path  # the model's
    hub_id: str | None = None  # set if the folder is a copy without the weights

    @classmethod
    def of(cls, spec: HandlerSpec | TritonSpec, hub_id: str | None = None) -> "ModelCode":
        class_name = spec.class_name if isinstance(spec, HandlerSpec) else _TRITON_CLASS
        return cls(Path(spec.file), class_name, Path(spec.model_folder), hub_id)

    @property
    def answering_method(self) -> str:
        return "execute" if self.class_name == _TRITON_CLASS else "__call__"

    @cached_property
    def sources(self) -> Sources:
        return read_sources(self.file, list(dict.fromkeys([self.folder, self.file.parent])))

    def in_order(self, findings: Iterable[Finding]) -> list[Finding]:
        return sorted(
            dict.fromkeys(findings), key=lambda one: (one.file != self.file, one.file, one.line or 0)
        )


class CodeAnalysis:
    """Of code whose own file can be parsed."""

    def __init__(self, code: ModelCode, conditions: Conditions) -> None:
        self.code, self.conditions = code, conditions
        self.lineage = _lineage(code)
        methods = methods_of(self.lineage)
        hooks = [one for one in methods if one.name in (*LOADING_HOOKS, "finalize", code.answering_method)]
        # A library's class may call any method of ours, as a torch module calls forward().
        self.program = Program(code.sources, methods if has_unseen_base(self.lineage) else hooks)
        self.entry = next((one for one in methods if one.name == code.answering_method), None)
        built = next((one for one in methods if one.name == "__init__"), None)
        folder_name = next(iter(parameters(built)), None) if built else None
        self.values = ValueResolver(self.program, conditions.machine, code.folder, folder_name)

    @cached_property
    def flow(self) -> RequestFlow:
        return RequestFlow(self.program, self.entry)

    @cached_property
    def packages(self) -> Packages:
        return read_packages(self.code.folder)

    def curable(self, node: ast.AST, kind: Kind, severity: Severity, problem: str, edit: str) -> Finding:
        """A fault that `--compat` cures, and so only a note when that flag is given."""
        if self.conditions.compat:
            return self.program.finding(node, kind, Severity.NOTE, problem, "--compat takes care of it.")
        return self.program.finding(node, kind, severity, problem, f"Serve with --compat, or {edit}.")


def methods_of(classes: Iterable[ast.AST]) -> list[Function]:
    bodies = (cls.body for cls in classes if isinstance(cls, ast.ClassDef))
    return [member for body in bodies for member in body if isinstance(member, Function)]


def _lineage(code: ModelCode) -> list[ast.ClassDef]:
    """The class that is served, then those of its ancestors that are the model's own."""
    trees = reversed(code.sources.trees.values())  # so that the entry's file has the last word
    classes = {node.name: node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    names, found = [real_name(code.class_name, code.sources.trees[code.file]) or ""], []
    for name in names:
        if name in classes and classes[name] not in found:
            found.append(classes[name])
            names.extend(last_name(base) for base in classes[name].bases)
    return found


def real_name(name: str, tree: ast.Module) -> str | None:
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
