"""Long-lived objects that requests change, or that generate() changes for them."""

import ast
from collections.abc import Iterator

from handrail.check.findings import Finding, Kind, Severity
from handrail.check.hazards.analysis import HazardAnalysis
from handrail.check.hazards.changes import StateChange, find_changes, is_kept_method
from handrail.check.program import last_name

# Arguments of generate() that keep state, each with how deep in its value that state lies.
_STATEFUL = {"streamer": 0, "past_key_values": 0, "stopping_criteria": 1, "logits_processor": 1}
_LISTS = ("StoppingCriteriaList", "LogitsProcessorList")


def find_shared_changes(analysis: HazardAnalysis) -> Iterator[Finding]:
    loading, answering = analysis.phases.loading, analysis.phases.answering
    early = (node for node in loading if isinstance(node, ast.Attribute) and node not in answering)
    kept = [StateChange(node, node.value) for node in early if is_kept_method(analysis, node)]
    for change in (*find_changes(analysis, answering), *kept):
        if change.is_adapter_switch:
            kind = Kind.ADAPTER_SWITCH
            problem = f"{last_name(change.node)}() changes the adapter for every request that is under way."
            remedy = "Load the adapters at the start, and choose with generate(adapter_names=[...])."
        else:
            kind, verb = Kind.SHARED_STATE, "changes" if change.node is change.changed else "may change"
            problem = f"A request {verb} {ast.unparse(change.changed)}, which other requests share."
            remedy = "Do this at load, or work on a local variable that holds the request's own copy."
        yield analysis.program.finding(change.node, kind, Severity.ERROR, problem, remedy)


def find_shared_arguments(analysis: HazardAnalysis) -> Iterator[Finding]:
    program = analysis.program
    for node in {**analysis.phases.answering, **analysis.phases.loading}:
        for name, value in _named_values(node):
            if name not in _STATEFUL or isinstance(value, ast.Constant):
                continue
            if node in analysis.phases.answering:
                is_shared = analysis.sharing.distance(value) <= _STATEFUL[name]
            else:  # kept in a table of options or in a pipeline, unless this is a warm-up
                is_shared = last_name(program.parents[node]) != "generate"
            if is_shared and not (_STATEFUL[name] and _is_own_code(analysis, value, set())):
                problem = f"All requests share one {name} object, which would see their tokens mixed."
                remedy = "Make a new one for each request."
                yield program.finding(value, Kind.SHARED_STATE, Severity.ERROR, problem, remedy)


def _is_own_code(analysis: HazardAnalysis, node: ast.expr, seen: set[ast.expr]) -> bool:
    """Whether it holds only objects of the model's own classes, whose changes to themselves are found."""
    match node:
        case ast.List(elts=parts) | ast.Tuple(elts=parts):
            pass
        case ast.Call(args=parts) if last_name(node) in _LISTS:
            pass
        case ast.Call(func=maker):
            made = analysis.phases.named(maker)
            return bool(made) and all(isinstance(one, ast.ClassDef) for one in made)
        case _:
            parts = [] if node in seen else list(analysis.program.assigned(node))
    return bool(parts) and all(_is_own_code(analysis, part, seen | {node}) for part in parts)


def _named_values(node: ast.AST) -> Iterator[tuple[object, ast.expr]]:
    match node:
        case ast.keyword(arg=name, value=value):
            yield name, value
        case ast.Dict(keys=keys, values=values):
            pairs = zip(keys, values, strict=True)
            yield from ((key.value, value) for key, value in pairs if isinstance(key, ast.Constant))
        case ast.Assign(targets=[ast.Subscript(slice=ast.Constant(value=key))], value=value):
            yield key, value
