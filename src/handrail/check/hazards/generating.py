"""Which code may reach transformers' generate()."""

import ast
import re
from collections.abc import Iterable

from handrail.check.hazards.analysis import HazardAnalysis
from handrail.check.program import argument, last_name

_GENERATING_TASKS = re.compile(
    r"text(2text)?-generation|conversational|summarization|translation.*|[\w-]+-to-text|any-to-any"
    r"|automatic-speech-recognition|(visual|document)-question-answering"
)
_GENERATING_CLASSES = re.compile(r"(\w*Generation|\w+ToText|Summarization|Translation|AnyToAny)Pipeline")
_RUNNING = re.compile(r"chat|complete|generate|infer|invoke|predict|run|transcribe")
_NOT_A_MODEL = re.compile(r"tokenizer|processor|extractor", re.IGNORECASE)


def mentions_generate(analysis: HazardAnalysis, node: ast.AST) -> bool:
    """`x.generate`, called or handed over, or the making of a pipeline that calls it."""
    program = analysis.program
    if isinstance(node, ast.Attribute) and node.attr == "generate":
        is_ours = last_name(node.value) in ("self", "cls") and analysis.phases.named(node)
        return not (is_ours or program.is_library(node))
    if not (isinstance(node, ast.Call) and program.dotted(node).startswith("transformers.")):
        return False
    if program.dotted(node).endswith(".pipeline"):
        tasks = [text for text, _ in analysis.values.texts(argument(node, 0, "task"))]
        return not tasks or any(map(_GENERATING_TASKS.fullmatch, tasks))
    return bool(_GENERATING_CLASSES.fullmatch(program.dotted(node).rpartition(".")[2]))


def answers_by_generating(analysis: HazardAnalysis) -> bool:
    # A pipeline, or a bound method, that is made at load is there to be called. A warm-up is not.
    parents = analysis.program.parents
    kept = (node for node in analysis.phases.loading if getattr(parents.get(node), "func", None) is not node)
    return any(mentions_generate(analysis, node) for node in (*analysis.phases.answering, *kept))


def may_generate(analysis: HazardAnalysis, nodes: Iterable[ast.AST]) -> bool:
    """Errs towards yes: whatever is kept in a variable and called may be a pipeline, or wrap a model."""
    return any(_runs_a_model(analysis, node) for node in analysis.phases.follow(nodes))


def _runs_a_model(analysis: HazardAnalysis, node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return mentions_generate(analysis, node)
    if not isinstance(node, ast.Call):
        return False
    program, callee = analysis.program, node.func
    if program.is_library(callee) or _NOT_A_MODEL.search(ast.unparse(callee)):
        return False
    is_ours, is_assigned = bool(analysis.phases.named(callee)), bool(program.assigned(callee))
    if isinstance(callee, ast.Name):
        return not is_ours and (program.is_local(callee) or is_assigned)
    is_held = not isinstance(callee, ast.Attribute) or is_assigned
    return is_held or (not is_ours and bool(_RUNNING.match(last_name(callee))))
