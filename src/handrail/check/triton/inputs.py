"""What the code's treatment of an input shows of its type, its shape and whether it may be absent."""

import ast
import re
from collections.abc import Iterator, Sequence

from handrail.check.analysis import CodeAnalysis
from handrail.check.program import Function, Program, argument, bind, last_name
from handrail.check.triton.outputs import STRING, named_type
from handrail.check.triton.tensors import TensorUse
from handrail.core.signature import ANY_SIZE
from handrail.triton.config_draft import InferredTensor

Dims = tuple[int, ...]  # the leading sizes that indexing and loops have used up so far

_SAME_METHODS = {"as_numpy", "tolist", "copy", "astype", "to", "to_dlpack", "flatten", "ravel", "squeeze"}
_SAME_FUNCTIONS = {"list", "array", "asarray", "from_numpy", "tensor", "as_tensor", "from_dlpack"}
_TAKING_BYTES = {"decode", "loads", "b64decode", "frombuffer"}
_GUESSES = {
    **dict.fromkeys(("str", "BytesIO"), STRING),
    **dict.fromkeys(("int", "range"), "TYPE_INT32"),
    "float": "TYPE_FP32",
    "bool": "TYPE_BOOL",
    "long": "TYPE_INT64",
}
_BY_NAME = {
    "TYPE_INT64": r"(.*_)?(ids|mask)",
    "TYPE_INT32": r"(max|min|num)_.*|.*_(count|len|length)|top_k|seed",
    STRING: r"(.*_)?(text|prompt|query|url|json)s?(_.*)?",
    "TYPE_BOOL": r"(is|do|use)_.*|stream",
    "TYPE_FP32": r"(?s).*",
}


def infer_input(analysis: CodeAnalysis, name: str, uses: Sequence[TensorUse]) -> InferredTensor:
    program = analysis.program
    seen = {node: dims for use in uses for node, dims in _follow(program, use).items()}
    takers = [_taker(program, node) for node in seen]
    is_text = any(name in _TAKING_BYTES for name, _ in takers)
    named = [named_type(program, call) for _, call in takers if call]
    guesses = [*filter(None, named), *(_GUESSES[name] for name, _ in takers if name in _GUESSES)]
    guesses += [data_type for data_type, pattern in _BY_NAME.items() if re.fullmatch(pattern, name.lower())]
    shapes = [
        *seen.values(),
        *(shape for node, dims in seen.items() for shape in _shapes(program, node, dims)),
    ]
    dims = max(shapes, key=lambda shape: (len(shape), ANY_SIZE in shape)) or (ANY_SIZE,)
    is_optional = all(allows_absence(program, use) for use in uses)
    return InferredTensor(name, STRING if is_text else guesses[0], dims, is_text, False, is_optional)


def allows_absence(program: Program, use: TensorUse) -> bool:
    """Whether the code tests for the input, and goes on without it."""
    tests = [
        test for node, dims in _follow(program, use).items() if not dims and (test := _test_of(program, node))
    ]
    helpers = {program.scope(call) for call in use.calls[:-1]}
    has_default = len(use.site.args) + len(use.site.keywords) > 2
    return any(not _refuses(test) and (has_default or program.scope(test) not in helpers) for test in tests)


def is_tested(program: Program, use: TensorUse) -> bool:
    return any(_test_of(program, node) for node, dims in _follow(program, use).items() if not dims)


def _follow(program: Program, use: TensorUse) -> dict[ast.AST, Dims]:
    """Every expression that stands for the tensor, its array or a part of that."""
    found: dict[ast.AST, Dims] = {}
    waiting: list[tuple[ast.AST, Dims]] = [(use.calls[0], ())]
    while waiting:
        node, dims = waiting.pop()
        if node not in found:
            found[node] = dims
            waiting += _onward(program, use, node, dims)
    return found


def _onward(program: Program, use: TensorUse, node: ast.AST, dims: Dims) -> Iterator[tuple[ast.AST, Dims]]:
    match parent := program.parents[node]:
        case ast.Attribute(attr=name) if name in _SAME_METHODS:
            yield program.parents[parent], dims
        case ast.Attribute(attr="item"):
            yield program.parents[parent], dims or (1,)
        case ast.Subscript(value=holder, slice=key) if holder is node:
            keys = key.elts if isinstance(key, ast.Tuple) else [key]
            yield parent, (*dims, *(1 if getattr(one, "value", None) == 0 else ANY_SIZE for one in keys))
        case ast.IfExp(test=test) if test is not node:
            yield parent, dims
        case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) | ast.NamedExpr(target=target):
            yield from (
                (read, dims) for read in (*_reads(program, target), parent) if isinstance(read, ast.expr)
            )
        case ast.Tuple(elts=items) if isinstance(statement := program.parents[parent], ast.Assign):
            targets = getattr(statement.targets[0], "elts", ())
            pairs = zip(targets, items, strict=True) if len(targets) == len(items) else ()
            yield from (
                (read, dims) for target, item in pairs if item is node for read in _reads(program, target)
            )
        case ast.For(target=target) | ast.comprehension(target=target) if parent.iter is node:
            yield from ((read, (*dims, ANY_SIZE)) for read in _reads(program, target))
        case ast.Return() if isinstance(function := program.scope(parent), Function):
            callers = program.callers(function)
            yield from ((call, dims) for call in [one for one in callers if one in use.calls] or callers)
        case ast.Call(args=[first, *_]) if first is node and last_name(parent) in _SAME_FUNCTIONS:
            yield parent, dims
        case ast.Call(args=given) if node in given:
            for callee in program.definitions.get(last_name(parent), ()):
                bound = bind(parent, callee) if isinstance(callee, Function) else {}
                reads = program.nodes(ast.Name, [callee])
                yield from ((read, dims) for read in reads if bound.get(read.id) is node)


def _reads(program: Program, target: ast.expr) -> list[ast.Name]:
    """Where the variable is read, until the same block gives it another value."""
    if not isinstance(target, ast.Name):
        return []
    statement = program.parents[target]
    owner = program.parents[statement]
    area = statement if isinstance(statement, ast.For) else program.scope(target)
    is_inline = isinstance(statement, ast.comprehension)
    names = [
        one
        for one in ast.walk(owner if is_inline else area)
        if isinstance(one, ast.Name) and one.id == target.id
    ]
    again = [
        program.parents[one]
        for one in names
        if isinstance(one.ctx, ast.Store)
        and one.lineno > target.lineno
        and program.parents[one] in getattr(owner, "body", ())
    ]
    last = min((getattr(one, "end_lineno", 0) for one in again), default=float("inf"))
    first = 0 if is_inline else target.lineno
    return [one for one in names if isinstance(one.ctx, ast.Load) and first <= one.lineno <= last]


def _taker(program: Program, node: ast.AST) -> tuple[str, ast.Call | None]:
    """The method that is called on the value, or the function whose first argument it is."""
    parent = program.parents[node]
    call = program.parents[parent] if isinstance(parent, ast.Attribute) else parent
    is_taken = isinstance(call, ast.Call) and (call.func is parent or argument(call, 0) is node)
    return (last_name(call), call) if is_taken and isinstance(call, ast.Call) else ("", None)


def _shapes(program: Program, node: ast.AST, dims: Dims) -> Iterator[Dims]:
    parent = program.parents[node]
    if isinstance(parent, ast.Attribute) and parent.attr == "shape":
        match program.parents[parent]:
            case ast.Assign(targets=[ast.Tuple(elts=sizes)]):
                yield (*dims, *(ANY_SIZE for _ in sizes))
            case ast.Subscript(slice=ast.Constant(value=int(axis))) if axis < 8:
                yield (*dims, *[ANY_SIZE] * (axis + 1))


def _test_of(program: Program, node: ast.AST) -> ast.AST | None:
    """The `if` that asks whether this is None, or the comparison if that stands elsewhere."""
    parent = program.parents[node]
    is_compared = isinstance(parent, ast.Compare) and getattr(parent.comparators[0], "value", 0) is None
    test = parent if is_compared else node
    while isinstance(program.parents[test], ast.BoolOp | ast.UnaryOp):
        test = program.parents[test]
    if getattr(program.parents[test], "test", None) is test:
        return program.parents[test]
    return parent if is_compared else None


def _refuses(test: ast.AST) -> bool:
    if not isinstance(test, ast.If):
        return isinstance(test, ast.Assert)
    text = ast.unparse(test.test)
    when_absent = test.body if "is None" in text or text.startswith("not ") else test.orelse
    parts = (part for statement in when_absent for part in ast.walk(statement))
    return any(isinstance(part, ast.Raise) or last_name(part) == "TritonError" for part in parts)
