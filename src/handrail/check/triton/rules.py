"""Holds a model's code against its config, and against the other models of its repository."""

import ast
from collections.abc import Collection, Iterator

from handrail.check.analysis import CodeAnalysis
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.program import last_name, parameters
from handrail.check.triton.api import suggest
from handrail.check.triton.inputs import is_tested
from handrail.check.triton.tensors import TensorUse, find_callees, find_inputs, find_outputs
from handrail.schemas.model_config import CONFIG_FILE, Config, is_decoupled


def find_undeclared_inputs(config: Config, analysis: CodeAnalysis) -> Iterator[Finding]:
    program = analysis.program
    controls = config.get("sequence_batching", {}).get("control_input", ())
    declared = {entry["name"]: entry for entry in (*config["input"], *controls)}
    for use in find_inputs(analysis):
        if use.name is None:
            continue
        is_guarded = is_tested(program, use)
        if use.name not in declared:
            problem = f"{CONFIG_FILE} has no input '{use.name}', so this always gives None."
            is_sure = use.is_literal and not is_guarded and _always_runs(analysis, use.site)
            severity = Severity.ERROR if is_sure else Severity.WARNING
            yield program.finding(use.site, Kind.TENSOR_NAME, severity, problem, _remedy(use, declared))
        elif declared[use.name].get("optional") and not is_guarded and _always_runs(analysis, use.site):
            problem = f"The input '{use.name}' is optional, and this gives None when a client leaves it out."
            yield program.finding(use.site, Kind.TENSOR_NAME, Severity.WARNING, problem, "Test for None.")


def find_undeclared_outputs(config: Config, analysis: CodeAnalysis) -> Iterator[Finding]:
    declared = [entry["name"] for entry in config["output"]]
    for use in find_outputs(analysis):
        if use.name and use.name not in declared:
            problem = f"{CONFIG_FILE} has no output '{use.name}', so this tensor is dropped without a word."
            remedy = _remedy(use, declared)
            yield analysis.program.finding(use.site, Kind.TENSOR_NAME, Severity.WARNING, problem, remedy)


def find_ignored_requests(config: Config, analysis: CodeAnalysis) -> Iterator[Finding]:
    program, entry = analysis.program, analysis.entry
    block = next((name for name in ("dynamic_batching", "sequence_batching") if name in config), None)
    if not (block and config["max_batch_size"] > 1 and entry and parameters(entry)):
        return
    names = (node for node in ast.walk(entry) if isinstance(node, ast.Name))
    uses = [program.parents[node] for node in names if node.id == parameters(entry)[0].arg]
    firsts = [use for use in uses if isinstance(use, ast.Subscript) and ast.unparse(use.slice) == "0"]
    if firsts and all(use in firsts or last_name(use) == "len" for use in uses):
        problem = f"Only the first request is read, but {block} puts several in one call."
        remedy = "Loop over the requests and answer each, or set max_batch_size: 1."
        yield program.finding(firsts[0], Kind.BATCHING, Severity.ERROR, problem, remedy)


def find_decoupled_returns(config: Config, analysis: CodeAnalysis) -> Iterator[Finding]:
    program = analysis.program
    words = [last_name(node) for node in program.nodes(ast.expr)]
    if not is_decoupled(config) or any("decoupled" in word for word in words):  # it may serve both ways
        return
    for statement in returned_responses(analysis):
        problem = "The model is decoupled, so execute() must return None; returning responses fails them."
        remedy = "Send each through request.get_response_sender(), or take decoupled out of the config."
        severity = Severity.ERROR if _always_runs(analysis, statement) else Severity.WARNING
        yield program.finding(statement, Kind.DECOUPLED, severity, problem, remedy)


def find_unknown_callees(models: Collection[str], analysis: CodeAnalysis) -> Iterator[Finding]:
    for use in find_callees(analysis):
        if use.name and use.name not in models:
            problem = f"This calls the model '{use.name}', which is not among those checked."
            remedy = suggest(use.name, models) or "Add it to the repository, or serve it as another TARGET."
            yield analysis.program.finding(use.site, Kind.MISSING_MODEL, Severity.WARNING, problem, remedy)


def returned_responses(analysis: CodeAnalysis) -> list[ast.Return]:
    """The statements of `execute` that plainly return a list."""
    program = analysis.program
    found = []
    for statement in program.nodes(ast.Return, [analysis.entry] if analysis.entry else []):
        values = [statement.value, *program.assigned(statement.value)] if statement.value else []
        if any(isinstance(value, ast.List | ast.ListComp) for value in values):
            found.append(statement)
    return found


def _remedy(use: TensorUse, declared: Collection[str]) -> str:
    return suggest(use.name or "", declared) or "Declare it, or mend its name."


def _always_runs(analysis: CodeAnalysis, node: ast.AST) -> bool:
    """Whether no branch lies between the start of `execute` and this node."""
    program = analysis.program
    for parent, _ in program.ancestors(node):
        if parent is analysis.entry:
            return True
        if isinstance(parent, ast.If | ast.IfExp | ast.BoolOp | ast.ExceptHandler | ast.Lambda | ast.Match):
            return False
        if isinstance(parent, ast.FunctionDef | ast.AsyncFunctionDef):
            calls = [call for call in program.callers(parent) if program.scope(call) is analysis.entry]
            return any(_always_runs(analysis, call) for call in calls)
    return False
