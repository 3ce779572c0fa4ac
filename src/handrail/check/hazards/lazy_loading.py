"""Loading on first use, where it can be shown to be harmless.

Requests give way only inside generate(), so a block without one runs whole. If it also shuts its own guard,
takes nothing from the request and touches only what was empty, it runs once, and as the constructor would.
"""

import ast
from collections.abc import Iterator

from handrail.check.hazards.analysis import HazardAnalysis
from handrail.check.hazards.changes import StateChange, find_changes
from handrail.check.hazards.generating import may_generate
from handrail.check.program import Function, last_name


def find_first_uses(analysis: HazardAnalysis) -> dict[ast.AST, None]:
    """The nodes of every such block."""
    found: dict[ast.AST, None] = {}
    for node in analysis.phases.answering:
        for guard, block in _guarded_blocks(analysis, node):
            nodes = [part for statement in block for part in ast.walk(statement)]
            if any(map(analysis.flow.carries_request, block)) or may_generate(analysis, nodes):
                continue
            reached = analysis.phases.follow(nodes)
            changes = list(find_changes(analysis, reached))
            is_shut = any(_shuts(analysis, change, guard) for change in changes)
            if is_shut and all(_was_empty(analysis, change, guard, reached) for change in changes):
                found |= dict.fromkeys(nodes)
    return found


def _guarded_blocks(analysis: HazardAnalysis, node: ast.AST) -> Iterator[tuple[str, list[ast.stmt]]]:
    """The statements that run only while something is empty, with the source of that something."""
    if not isinstance(node, ast.If):
        return
    tests = node.test.values if isinstance(node.test, ast.BoolOp) else [node.test]
    questions = list(map(_asks_if_empty, tests))
    if isinstance(getattr(node.test, "op", None), ast.Or) and not all(one and one[1] for one in questions):
        return
    for guard, is_empty in filter(None, questions):
        function = analysis.program.parents[node]
        if is_empty:
            yield guard, node.body
        elif isinstance(function, Function) and isinstance(node.body[-1], ast.Return) and len(tests) == 1:
            yield guard, [*node.orelse, *function.body[function.body.index(node) + 1 :]]


def _asks_if_empty(test: ast.expr) -> tuple[str, bool] | None:
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand) if inner := _asks_if_empty(operand):
            return inner[0], not inner[1]
        case ast.Compare(
            left=left, ops=[ast.Is() | ast.IsNot() as sign], comparators=[ast.Constant(value=None)]
        ):
            return ast.unparse(left), isinstance(sign, ast.Is)
        case ast.Call(func=ast.Name(id="hasattr"), args=[holder, ast.Constant(value=str(name))]):
            return f"{ast.unparse(holder)}.{name}", False
        case ast.Name() | ast.Attribute():
            return ast.unparse(test), False
    return None


def _shuts(analysis: HazardAnalysis, change: StateChange, guard: str) -> bool:
    statement = analysis.program.parents[change.node]
    is_emptied = isinstance(statement, ast.Assign) and _is_empty(statement.value)
    return change.node is change.changed and ast.unparse(change.node) == guard and not is_emptied


def _was_empty(
    analysis: HazardAnalysis, change: StateChange, guard: str, reached: dict[ast.AST, None]
) -> bool:
    if change.node is change.changed and ast.unparse(change.node) == guard:
        return True
    holder = analysis.flow.holder(change.changed)
    values = analysis.program.assigned(holder)
    is_filled_here = any(value in reached for value in values) and last_name(holder) != "self"
    return is_filled_here and all(value in reached or _is_empty(value) for value in values)


def _is_empty(value: ast.expr) -> bool:
    return isinstance(value, ast.Constant) and not value.value
