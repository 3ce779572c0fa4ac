"""Which code runs for a request, and which of its variables hold what the client sent."""

import ast
from collections.abc import Iterator, Sequence

from handrail.check.program import (
    Function,
    Program,
    Variable,
    arguments,
    bind,
    bindings,
    last_name,
    parameters,
)

_CHANGING_METHODS = {
    *("add", "append", "appendleft", "extend", "insert", "put", "setdefault", "update"),
    *("load_adapter", "load_lora_weights", "set_adapter", "set_adapters"),
}


class RequestFlow:
    def __init__(
        self, program: Program, entry: Function | None, functions: Sequence[ast.AST] | None = None
    ) -> None:
        self._program = program
        self.functions = program.reach([entry] if entry else []) if functions is None else list(functions)
        self._held: set[Variable] = set()
        if entry:
            names = [*parameters(entry)[:1], *filter(None, [entry.args.vararg])]
            self._held = {(entry, name.arg) for name in names}
        nodes = program.nodes(ast.AST, self.functions)
        count = 0
        while count < len(self._held):
            count = len(self._held)
            for node in nodes:
                self._spread(node)

    def carries_request(self, node: ast.AST) -> bool:
        return any(self._program.variable(part) in self._held for part in ast.walk(node))

    def writes(self, node: ast.AST) -> Iterator[tuple[ast.expr, ast.AST]]:
        """What this node assigns to or changes in place, each with what goes into it."""
        yield from bindings(node)
        if isinstance(node, ast.Call):
            if isinstance(node.func, ast.Attribute) and node.func.attr in _CHANGING_METHODS:
                yield from ((node.func, part) for part in arguments(node) or [node.func])
            elif self._program.dotted(node) == "setattr" and node.args:
                yield ast.Attribute(node.args[0], "", ast.Store()), node

    def holder(self, target: ast.expr) -> ast.expr:
        """`self.a` for `self.a.b[0]`, and `a` for `a[0].b`."""
        while isinstance(target, ast.Attribute | ast.Subscript):
            if target in self._program.parents and self._program.variable(target):
                break
            target = target.value
        return target

    def _spread(self, node: ast.AST) -> None:
        for target, source in self.writes(node):
            variable = self._program.variable(self.holder(target))
            # Only locals: one mark on `self.model` would otherwise spread to all that it touches.
            is_local = variable and isinstance(variable[0], Function) and variable[1] != "self"
            if variable and is_local and self.carries_request(source):
                self._held.add(variable)
        if isinstance(node, ast.Call):
            for function in self._program.definitions.get(last_name(node), ()):
                if isinstance(function, Function):
                    given = bind(node, function)
                    self._held |= {(function, name) for name in given if self.carries_request(given[name])}
