"""Locks held around generate(). The next request would wait for one while it has the turn, for ever."""

import ast
import re
from collections.abc import Iterator

from handrail.check.analysis import methods_of
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.hazards.analysis import HazardAnalysis
from handrail.check.hazards.generating import may_generate
from handrail.check.program import last_name

_CLASSES = re.compile(r"\w*Lock|(Bounded)?Semaphore|Condition|allocate_lock")
_NAMES = re.compile(r"(?<![bc])lock|mutex|semaphore|synchroni[sz]ed\b", re.IGNORECASE)
_TAKING = ("acquire", "flock", "lockf", "enter_context", "__enter__")


def find_held_locks(analysis: HazardAnalysis) -> Iterator[Finding]:
    for lock, held in _holdings(analysis):
        if held is None or may_generate(analysis, held):
            problem = (
                f"{ast.unparse(lock)} may be held around generate(), where overlapping requests deadlock."
            )
            remedy = "Remove the lock: this code never runs twice at once, even with --overlap."
            yield analysis.program.finding(lock, Kind.HELD_LOCK, Severity.ERROR, problem, remedy)


def _holdings(analysis: HazardAnalysis) -> Iterator[tuple[ast.expr, list[ast.AST] | None]]:
    """Each lock with the nodes that run under it; None if it is still held when its function is left."""
    for node in analysis.phases.answering:
        if isinstance(node, ast.With | ast.AsyncWith):
            held = [part for statement in node.body for part in ast.walk(statement)]
            is_left = any(isinstance(part, ast.Yield | ast.YieldFrom) for part in held)
            locks = (item.context_expr for item in node.items if _is_lock(analysis, item.context_expr))
            yield from ((lock, None if is_left else held) for lock in locks)
        elif (
            isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _TAKING
        ):
            lock = node.args[0] if node.func.attr == "enter_context" and node.args else node.func.value
            if node.func.attr in _TAKING[:3] or _is_lock(analysis, lock):
                yield lock, _until_released(analysis, node, lock)
    for function in analysis.phases.functions:
        for decorator in function.decorator_list:
            parts = [part for part in ast.walk(decorator) if isinstance(part, ast.Name | ast.Attribute)]
            is_ours = any(map(analysis.phases.named, parts))  # and so is read for what it does
            if not is_ours and any(_is_known_lock(analysis, part) for part in parts):
                yield decorator, analysis.phases.body(function)


def _is_lock(analysis: HazardAnalysis, node: ast.expr) -> bool:
    program = analysis.program
    if isinstance(node, ast.Call) and (own := analysis.phases.named(node.func)):
        # A class or a generator that takes a lock is found where it does so.
        returns = program.nodes(ast.Return, [one for one in own if not methods_of([one])])
        return any(_NAMES.search(ast.unparse(one)) for one in returns)
    # What is entered and was made out of sight may be one too.
    is_variable = isinstance(node, ast.Name | ast.Attribute) and not program.is_library(node)
    is_passed_in = is_variable and not program.assigned(analysis.flow.holder(node))
    return is_passed_in or _is_known_lock(analysis, node)


def _is_known_lock(analysis: HazardAnalysis, node: ast.expr) -> bool:
    program = analysis.program
    values = program.assigned(analysis.flow.holder(node.func if isinstance(node, ast.Call) else node))
    sources = [node, *values, *(origin for value in values for origin in program.assigned(value))]
    made = (last_name(part) for source in sources for part in ast.walk(source))
    return any(map(_CLASSES.fullmatch, made)) or bool(_NAMES.search(last_name(node)))


def _until_released(analysis: HazardAnalysis, taking: ast.Call, lock: ast.expr) -> list[ast.AST] | None:
    nodes = analysis.program.nodes(ast.expr, [analysis.program.scope(taking)])
    wanted = f"{ast.unparse(lock)}.release"
    ends = [node.lineno for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node) == wanted]
    if max(ends, default=0) < taking.lineno:
        return None
    held = [node for node in nodes if taking.lineno <= node.lineno <= max(ends)]
    return None if any(isinstance(node, ast.Yield) for node in held) else [*held]
