"""What the making of an output's array shows of its type and its shape."""

import ast
from collections.abc import Iterator, Sequence

from handrail.check.analysis import CodeAnalysis
from handrail.check.program import Program, argument, last_name, reachable
from handrail.check.triton.tensors import TensorUse
from handrail.core.signature import ANY_SIZE
from handrail.triton.config_draft import InferredTensor

STRING = "TYPE_STRING"
_TYPES = {
    **{f"{sign}int{bits}": f"TYPE_{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"TYPE_FP{bits}" for bits in (16, 32, 64)},
    **dict.fromkeys(("object", "object_", "O", "bytes", "bytes_", "string_", "str", "str_", "S"), STRING),
    **dict.fromkeys(("bool", "bool_"), "TYPE_BOOL"),
    **dict.fromkeys(("int", "long"), "TYPE_INT64"),
    "float": "TYPE_FP64",
    "bfloat16": "TYPE_BF16",
}
_FROM_DATA = ("array", "asarray", "tensor")
_FROM_SHAPE = ("zeros", "ones", "empty", "full")
_MAKING_TEXT = ("dumps", "encode", "decode", "str", "repr", "join", "format")
_KEEPING = ("astype", "reshape", "copy", "cpu", "detach", "numpy", "to", "contiguous")


def infer_output(analysis: CodeAnalysis, name: str, uses: Sequence[TensorUse]) -> InferredTensor:
    program = analysis.program
    types, shapes = [], []
    for use in uses:
        steps = [step for step in _history(program, use) if isinstance(step, ast.Call)]
        types += [found for step in steps if (found := named_type(program, step) or _literal_type(step))][:1]
        shapes += [shape for step in steps if (shape := _shape(step, is_text=STRING in types))][:1]
    is_type_known = len(set(types)) == 1
    if len(set(shapes)) != 1:
        return InferredTensor(name, next(iter(types), "TYPE_FP32"), is_type_known=is_type_known)
    dims = shapes[0]
    return InferredTensor(name, next(iter(types), "TYPE_FP32"), dims, is_type_known, ANY_SIZE not in dims)


def named_type(program: Program, call: ast.Call) -> str | None:
    """The type that `astype`, `to` or a `dtype` argument asks for."""
    name = last_name(call)
    position = 0 if name in ("astype", "to") else 1 if name in (*_FROM_DATA, *_FROM_SHAPE[:3]) else None
    given = argument(call, position, "dtype")
    for node in (given, *program.assigned(given)) if given else ():
        text = str(node.value) if isinstance(node, ast.Constant) else last_name(node)
        if isinstance(node, ast.Attribute) and program.dotted(node) == "torch.float":
            return "TYPE_FP32"
        if text in _TYPES and not isinstance(node, ast.Call):
            return _TYPES[text]
    return None


def _history(program: Program, use: TensorUse) -> Iterator[ast.expr]:
    """The expressions that the array has been, the latest first."""

    def earlier(node: ast.expr) -> list[ast.expr]:
        callers = program.passed(node)
        found = program.assigned(node)[::-1]
        found += [value for call, value in callers if call in use.calls] or [value for _, value in callers]
        if isinstance(node, ast.Call):
            found += program.results(node)
            if isinstance(node.func, ast.Attribute) and node.func.attr in _KEEPING:
                found.append(node.func.value)
            elif last_name(node) in ("to_dlpack", "ascontiguousarray"):
                found += node.args[:1]
        return found[::-1]

    return reachable(use.calls[0].args[1:2], earlier)


def _literal_type(call: ast.Call) -> str | None:
    if last_name(call) in _FROM_SHAPE[:3] and len(call.args) == 1 and not call.keywords:
        return "TYPE_FP32" if ast.unparse(call.func).startswith("torch") else "TYPE_FP64"
    item = (
        argument(call, 0)
        if last_name(call) in _FROM_DATA[:2] and len(call.args) == 1 and not call.keywords
        else None
    )
    while isinstance(item, ast.ListComp) or (isinstance(item, ast.List) and item.elts):
        item = item.elt if isinstance(item, ast.ListComp) else item.elts[0]
    if isinstance(item, ast.JoinedStr) or (isinstance(item, ast.Call) and last_name(item) in _MAKING_TEXT):
        return STRING
    return _TYPES.get(type(item.value).__name__) if isinstance(item, ast.Constant) else None


def _shape(call: ast.Call, *, is_text: bool) -> tuple[int, ...]:
    name, first = last_name(call), argument(call, 0)
    if name in (*_FROM_SHAPE, "reshape") and first:
        sizes = getattr(first, "elts", call.args if name == "reshape" else [first])
        values = [getattr(size, "value", None) for size in sizes]
        return tuple(value if type(value) is int and value > 0 else ANY_SIZE for value in values)
    dims: list[int] = []
    while name in _FROM_DATA and (
        isinstance(first, ast.ListComp) or (isinstance(first, ast.List) and first.elts)
    ):
        is_counted = isinstance(first, ast.List) and not any(
            isinstance(one, ast.Starred) for one in first.elts
        )
        dims.append(len(getattr(first, "elts", ())) if is_counted else ANY_SIZE)
        first = first.elt if isinstance(first, ast.ListComp) else first.elts[0]
    # Unless it is plainly one value, the innermost item may be a row.
    is_single = (
        is_text or isinstance(first, ast.Constant) or (first and last_name(first) in ("len", "int", "float"))
    )
    return tuple(dims) if is_single else (ANY_SIZE,) * len(dims)
