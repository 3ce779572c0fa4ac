"""Whole generation configs, whose unset options held defaults in transformers 4 and hold None in 5."""

import ast
from collections.abc import Iterator
from functools import partial

from handrail.check.analysis import CodeAnalysis
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.program import Program, argument, last_name, reachable

_COPIERS = ("dict", "copy", "deepcopy")


def find_old_configs(analysis: CodeAnalysis, call: ast.Call) -> Iterator[Finding]:
    program = analysis.program
    makers = (call, *program.assigned(call.func))
    is_pipeline = any(program.dotted(maker) == "transformers.pipeline" for maker in makers)
    if not (is_pipeline or last_name(call) == "generate"):
        return
    unpacked = [keyword.value for keyword in call.keywords if keyword.arg is None]
    if any(_lists_every_option(program, one) for one in reachable(unpacked, partial(_made_from, program))):
        may_pass = _settings(program, "num_beams") and _settings(program, "num_return_sequences")
        yield analysis.curable(
            call,
            Kind.OUTDATED_CALL,
            Severity.WARNING if may_pass else Severity.ERROR,
            "A whole generation config is unpacked, and in transformers 5 its unset options are None.",
            "pass the object as generation_config=",
        )
    elif is_pipeline and argument(call, None, "generation_config") and not _settings(program, "do_sample"):
        temperatures = (analysis.values.of(node) for node in _settings(program, "temperature"))
        if any(found.value == 0 for values in temperatures for found in values):
            problem = "A pipeline of transformers 5 samples by default, and refuses a temperature of 0."
            yield analysis.curable(call, Kind.OUTDATED_CALL, Severity.WARNING, problem, "set do_sample=False")


def _made_from(program: Program, node: ast.expr) -> list[ast.expr]:
    """The objects of which this one is a copy, a merger or another name."""
    match node:
        case ast.Dict(keys=keys, values=values):
            return [value for key, value in zip(keys, values, strict=True) if key is None]
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            return [left, right]
        case ast.Call(func=ast.Attribute(value=table, attr="copy"), args=[]):
            return [table]
        case ast.Call(args=args, keywords=keywords) if last_name(node) in _COPIERS:
            return [*args, *(keyword.value for keyword in keywords if keyword.arg is None)]
    return program.assigned(node)


def _lists_every_option(program: Program, node: ast.expr) -> bool:
    """Whether a dictionary is a config's own."""
    match node:
        case (
            ast.Call(func=ast.Attribute(value=config, attr="to_dict"))
            | ast.Call(func=ast.Name(id="vars"), args=[config])
            | ast.Attribute(value=config, attr="__dict__")
        ):
            return any(
                last_name(one) == "generation_config" or "GenerationConfig" in program.dotted(one).split(".")
                for one in reachable([config], partial(_made_from, program))
            )
    return False


def _settings(program: Program, option: str) -> list[ast.expr]:
    """What the code gives an option anywhere: as a keyword, an attribute or an entry."""
    found = [keyword.value for keyword in program.nodes(ast.keyword) if keyword.arg == option]
    for assignment in program.nodes(ast.Assign):
        keys = [one.slice if isinstance(one, ast.Subscript) else one for one in assignment.targets]
        found += [assignment.value for key in keys if _names(key, option)]
    for table in program.nodes(ast.Dict):
        found += [value for key, value in zip(table.keys, table.values, strict=True) if _names(key, option)]
    return found


def _names(key: ast.expr | None, option: str) -> bool:
    return (isinstance(key, ast.Attribute) and key.attr == option) or (
        isinstance(key, ast.Constant) and key.value == option
    )
