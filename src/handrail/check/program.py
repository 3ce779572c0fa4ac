"""An index of a model's code: where each node stands, what each name is given, and which code can run.

Functions are matched to their callers by name alone, which may take in too much and seldom too little.
"""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from handrail.check.findings import Finding, Kind, Severity
from handrail.check.sources import Import, Sources

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Variable = tuple[ast.AST | None, str]  # its scope and its name; an attribute of `self` has no scope
Node = TypeVar("Node", bound=ast.AST)


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c`, `a.b.c()` and `c`."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def argument(call: ast.Call, position: int | None, *keywords: str) -> ast.expr | None:
    if position is not None and len(call.args) > position:
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg in keywords), None)


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def receiver_of(call: ast.Call) -> ast.expr | None:
    """`a.b` for `a.b.c()`."""
    return call.func.value if isinstance(call.func, ast.Attribute) else None


def reachable(starts: Iterable[Node], onward: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """`starts`, and all that `onward` leads to from them, once each. Depth first, from the last."""
    seen, waiting = set(), list(starts)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += onward(node)


def parameters(function: Function) -> list[ast.arg]:
    """Those that take a position, without `self`."""
    found = [*function.args.posonlyargs, *function.args.args]
    return found[1:] if found and found[0].arg in ("self", "cls") else found


def defaults(function: Function) -> dict[str, ast.expr]:
    signature = function.args
    pairs = [
        *zip([*signature.posonlyargs, *signature.args][::-1], signature.defaults[::-1], strict=False),
        *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
    ]
    return {parameter.arg: default for parameter, default in pairs if default}


def bind(call: ast.Call, function: Function) -> dict[str, ast.expr]:
    """What the call gives each parameter, by name."""
    named = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    return named | dict(zip((one.arg for one in parameters(function)), call.args, strict=False))


class Program:
    def __init__(self, sources: Sources, entry_points: Iterable[Function]) -> None:
        self.sources = sources
        self.parents: dict[ast.AST, ast.AST] = {}
        self.definitions: dict[str, list[Definition]] = defaultdict(list)
        self.assignments: dict[Variable, list[ast.expr]] = defaultdict(list)
        self._stored: dict[Variable | None, list[ast.expr]] = defaultdict(list)
        self._files: dict[ast.AST, Path] = {}
        self._bodies: dict[ast.AST, list[ast.AST]] = defaultdict(list)  # by function or module
        self._locals: set[Variable] = set()
        self._imported: dict[tuple[Path, str], str] = {}
        self._own_imports: dict[tuple[Path, str], ast.Module] = {}
        for file, tree in sources.trees.items():
            self._index(file, tree)
        self._index_assignments()
        decorated = [one for named in self.definitions.values() for one in named if one.decorator_list]
        hooks = [one for one in decorated if isinstance(self.parents[one], ast.Module)]
        self._live = self.reach([*sources.trees.values(), *entry_points, *hooks])
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)
        for call in self.nodes(ast.Call):
            self._calls[last_name(call)].append(call)

    def nodes(self, kind: type[Node], scopes: Iterable[ast.AST] | None = None) -> list[Node]:
        """Those in the code that can run, or in the given functions."""
        bodies = (self._bodies[scope] for scope in (self._live if scopes is None else scopes))
        return [node for body in bodies for node in body if isinstance(node, kind)]

    def reach(self, starts: Iterable[ast.AST]) -> list[ast.AST]:
        """These functions or modules, and every function that they mention, however indirectly."""
        return list(reachable(starts, self._mentioned_in))

    def ancestors(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each node around this one, from the inside out, with its child that leads here."""
        while parent := self.parents.get(node):
            yield parent, node
            node = parent

    def scope(self, node: ast.AST) -> ast.AST:
        return next(parent for parent, _ in self.ancestors(node) if isinstance(parent, Function | ast.Module))

    def file(self, node: ast.AST) -> Path:
        return self._files[node]

    def callers(self, function: Function) -> list[ast.Call]:
        owner = self.parents[function]
        is_constructor = function.name == "__init__" and isinstance(owner, ast.ClassDef)
        return self._calls.get(getattr(owner, "name", "") if is_constructor else function.name, [])

    def dotted(self, node: ast.AST) -> str:
        """`torch.cuda.init` for that name or a call of it, however it was imported."""
        parts: list[str] = []
        node = node.func if isinstance(node, ast.Call) else node
        while isinstance(node, ast.Attribute):
            parts.insert(0, node.attr)
            node = node.value
        first = (
            self._imported.get((self._files[node], node.id), node.id) if isinstance(node, ast.Name) else ""
        )
        return ".".join([first, *parts])

    def imports(self, *packages: str) -> bool:
        return any(name.partition(".")[0] in packages for name in self._imported.values())

    def is_library(self, node: ast.AST) -> bool:
        """Whether this is a name that comes from an import of someone else's code, or an attribute of one."""
        while isinstance(node, ast.Attribute):
            node = node.value
        key = (self._files[node], node.id if isinstance(node, ast.Name) else "")
        is_imported = key in self._imported and key not in self._own_imports
        return is_imported and not self.is_local(node)

    def is_local(self, node: ast.AST) -> bool:
        scope, _ = self.variable(node) or (None, "")
        return isinstance(scope, Function)

    def variable(self, node: ast.AST) -> Variable | None:
        """What a name, an attribute of `self`, or a name in one of the model's modules or classes means."""
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            named = self.definitions.get(node.value.id, ())
            if node.value.id in ("self", "cls") or any(isinstance(one, ast.ClassDef) for one in named):
                return None, node.attr
            module = self._own_imports.get((self._files[node], node.value.id))
            return (module, node.attr) if module else None
        if not isinstance(node, ast.Name):
            return None
        is_in_function = False  # from which a class's names cannot be seen
        for parent, _ in self.ancestors(node):
            is_class = isinstance(parent, ast.ClassDef)
            if (parent, node.id) in self._locals and not (is_class and is_in_function):
                return (None if is_class else parent), node.id
            is_in_function = is_in_function or isinstance(parent, Function)
        if module := self._own_imports.get((self._files[node], node.id)):
            return module, self.dotted(node).rpartition(".")[2]
        return self.sources.trees[self._files[node]], node.id

    def assigned(self, node: ast.AST) -> list[ast.expr]:
        variable = self.variable(node)
        return self.assignments.get(variable, []) if variable else []

    def passed(self, node: ast.AST) -> list[tuple[ast.Call, ast.expr]]:
        """For a parameter: each call of its function, with what that gives it."""
        function, name = self.variable(node) or (None, "")
        if not isinstance(function, Function):
            return []
        return [(call, value) for call in self.callers(function) if (value := bind(call, function).get(name))]

    def stored(self, node: ast.AST) -> list[ast.expr]:
        """All that goes into a variable: by assignment, from a loop, a `with` or a caller, or as an item."""
        variable = self.variable(node)
        return [*self._stored[variable], *(value for _, value in self.passed(node))] if variable else []

    def returned(self, functions: Iterable[ast.AST]) -> list[ast.expr]:
        return [statement.value for statement in self.nodes(ast.Return, functions) if statement.value]

    def results(self, node: ast.AST) -> list[ast.expr]:
        """What the model's own functions of this name return."""
        return self.returned(self.definitions.get(last_name(node), ()))

    def finding(self, node: ast.AST, kind: Kind, severity: Severity, problem: str, remedy: str) -> Finding:
        return Finding(kind, severity, self._files[node], getattr(node, "lineno", 1), problem, remedy)

    def _mentioned_in(self, scope: ast.AST) -> Iterator[ast.AST]:
        if isinstance(scope, ast.ClassDef):  # a library may call any method of a class that it is given
            yield from (member for member in scope.body if isinstance(member, Function))
        for node in self._bodies[scope]:
            name = self.dotted(node).rpartition(".")[2] if isinstance(node, ast.Name) else last_name(node)
            yield from () if name.startswith("__") else self.definitions.get(name, ())

    def _index(self, file: Path, tree: ast.Module) -> None:
        waiting: list[tuple[ast.AST, ast.AST, ast.AST]] = [(tree, tree, tree)]
        shared: set[Variable] = set()
        while waiting:
            node, body, namespace = waiting.pop()
            self._files[node] = file
            self._bodies[body].append(node)
            match node:
                case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                    self._locals.add((namespace, name))
                case ast.Global(names=names) | ast.Nonlocal(names=names):
                    shared.update((namespace, name) for name in names)
                case ast.Import() | ast.ImportFrom():
                    self._index_import(node, file)
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    self.definitions[node.name].append(node)
                    self._locals.add((namespace, node.name))
                    body, namespace = body if isinstance(node, ast.ClassDef) else node, node
            for child in reversed(list(ast.iter_child_nodes(node))):
                self.parents[child] = node
                waiting.append((child, body, namespace))
        self._locals -= shared

    def _index_import(self, statement: Import, file: Path) -> None:
        for alias in statement.names:
            name = alias.asname or alias.name.partition(".")[0]
            single: Import
            if isinstance(statement, ast.ImportFrom):
                single = ast.ImportFrom(statement.module, [alias], statement.level)
                self._imported[file, name] = f"{statement.module or ''}.{alias.name}"
            else:
                single = ast.Import([alias])
                self._imported[file, name] = alias.name if alias.asname else name
            if (own := self.sources.files_of(single, file)) and own[-1] in self.sources.trees:
                self._own_imports[file, name] = self.sources.trees[own[-1]]

    def _index_assignments(self) -> None:
        for node in self._files:
            for target, value in bindings(node):
                if variable := self.variable(target):
                    self._stored[variable].append(value)
                    if isinstance(node, ast.Assign | ast.AnnAssign):
                        self.assignments[variable].append(value)
            match node:
                case ast.Call(func=ast.Attribute(items, "append" | "extend" | "insert"), args=[*_, item]):
                    self._stored[self.variable(items)].append(item)


def bindings(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """What a statement writes to, each with the expression that its value comes from."""
    match node:
        case ast.Assign(targets=targets, value=value):
            pairs = [(target, value) for target in targets]
        case ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr() if node.value:
            pairs = [(node.target, node.value)]
        case ast.For() | ast.AsyncFor() | ast.comprehension():
            pairs = [(node.target, node.iter)]
        case ast.withitem() if node.optional_vars:
            pairs = [(node.optional_vars, node.context_expr)]
        case _:
            return
    while pairs:
        target, value = pairs.pop()
        if not isinstance(target, ast.Tuple | ast.List):
            yield (target.value if isinstance(target, ast.Starred) else target), value
        elif isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts):
            pairs += zip(target.elts, value.elts, strict=True)
        else:
            pairs += [(part, value) for part in target.elts]
