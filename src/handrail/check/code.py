"""Runs every rule over one handler or Triton model."""

from collections.abc import Callable, Iterable, Iterator

from handrail.check import cuda, imports, models, outdated, requests, state
from handrail.check.analysis import CodeAnalysis, ModelCode, has_unseen_base, real_name
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.machine import Conditions

Rule = Callable[[CodeAnalysis], Iterable[Finding]]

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


def check_code(code: ModelCode, conditions: Conditions, extra_rules: Iterable[Rule] = ()) -> list[Finding]:
    """In the order of files and lines."""
    findings = list(code.sources.faults.values())
    if code.file in code.sources.trees:
        try:
            analysis = CodeAnalysis(code, conditions)
            for rule in (_find_missing_entry, *_RULES, *extra_rules):
                findings.extend(rule(analysis))
        except RecursionError:
            problem, remedy = "This code nests too deeply to be checked in full.", "Try it with handrail run."
            findings.append(Finding(Kind.SYNTAX, Severity.WARNING, code.file, None, problem, remedy))
    return code.in_order(findings)


def _find_missing_entry(analysis: CodeAnalysis) -> Iterator[Finding]:
    code, program, lineage = analysis.code, analysis.program, analysis.lineage
    method = code.answering_method
    if analysis.entry:
        return
    if real_name(code.class_name, program.sources.trees[code.file]) is None:
        problem = f"This file defines no class {code.class_name}."
        remedy = f"Give that name to the class whose {method} answers a request."
        yield Finding(Kind.ENTRY_POINT, Severity.ERROR, code.file, 1, problem, remedy)
    elif lineage and not (has_unseen_base(lineage) or (None, method) in program.assignments):
        problem = f"{code.class_name} has no {method} method."
        remedy = f"Add def {method}(self, {'data' if method == '__call__' else 'requests'})."
        yield program.finding(lineage[0], Kind.ENTRY_POINT, Severity.ERROR, problem, remedy)
