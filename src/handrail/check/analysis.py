"""All that the rules know about one model's code."""

import ast
from dataclasses import dataclass
from pathlib import Path

from handrail.check.findings import Finding, Kind, Severity
from handrail.check.flow import RequestFlow
from handrail.check.machine import Conditions
from handrail.check.packages import Packages
from handrail.check.program import Function, Program
from handrail.check.values import ValueResolver


@dataclass(frozen=True, slots=True)
class CodeAnalysis:
    folder: Path
    hub_id: str | None  # set if the folder is a copy without the weights
    program: Program
    values: ValueResolver
    flow: RequestFlow
    packages: Packages
    conditions: Conditions
    lineage: list[ast.ClassDef]  # the class that is served, then its ancestors among the model's own
    entry: Function | None  # the method that answers

    def curable(self, node: ast.AST, kind: Kind, severity: Severity, problem: str, edit: str) -> Finding:
        """A fault that `--compat` cures, and so only a note when that flag is given."""
        if self.conditions.compat:
            return self.program.finding(node, kind, Severity.NOTE, problem, "--compat takes care of it.")
        return self.program.finding(node, kind, severity, problem, f"Serve with --compat, or {edit}.")
