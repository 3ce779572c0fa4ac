"""Which code runs while the model loads, and which may run while it answers.

A function that is handed over as a value, at any time, is taken to run while answering: it may be a hook,
an entry in a table, a wrapper or a thread.
"""

import ast
from collections.abc import Collection, Iterable, Iterator

from handrail.check.analysis import LOADING_HOOKS, CodeAnalysis, has_unseen_base, methods_of
from handrail.check.program import Function, defaults, last_name

CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_CACHING = ("cache", "cached", "cached_property", "lru_cache", "memoize")


def is_cached(function: Function) -> bool:
    return any(last_name(decorator) in _CACHING for decorator in function.decorator_list)


class Phases:
    def __init__(self, analysis: CodeAnalysis, first_uses: Collection[ast.AST] = ()) -> None:
        """`first_uses`: nodes that stand in the answering code but run once, and so count as loading."""
        self._analysis, self._program, self._first_uses = analysis, analysis.program, first_uses
        self.escaped: dict[Function, None] = {}
        hooks = [one for one in methods_of(analysis.lineage) if one.name in LOADING_HOOKS]
        decorators = [node for one in self._all_functions() for node in self._decorating(one)]
        start = self._program.nodes(ast.AST, [*self._program.sources.trees.values(), *hooks])
        self.loading = self.follow([*start, *decorators, *first_uses])
        self.answering = self._find_answering()
        self.functions = [one for one in self._all_functions() if one.args in self.answering]
        cached = [one for one in self.functions if is_cached(one)]
        self.loading |= self.follow(self._program.nodes(ast.AST, cached))

    def follow(self, nodes: Iterable[ast.AST], skipped: Collection[ast.AST] = ()) -> dict[ast.AST, None]:
        """These nodes, and those of every function that they call, however indirectly."""
        found: dict[ast.AST, None] = {}
        entered: set[Function] = set()
        waiting = list(nodes)
        while waiting:
            if (node := waiting.pop()) in found or node in skipped:
                continue
            found[node] = None
            for function in self._run_by(node):
                waiting += () if function in entered else self.body(function)
                entered.add(function)
        return found

    def loads(self, function: Function) -> bool:
        return function.args in self.loading

    def body(self, function: Function) -> list[ast.AST]:
        """Without what runs when the function is defined."""
        early = set(self._decorating(function))
        return [node for node in self._program.nodes(ast.AST, [function]) if node not in early]

    def named(self, node: ast.AST) -> list[Function | ast.ClassDef]:
        """The model's own functions and classes that a name or an attribute may mean."""
        program = self._program
        if not isinstance(node, ast.Name | ast.Attribute) or program.is_library(node):
            return []
        scope, name = program.variable(node) or (None, last_name(node))
        found = program.definitions.get(name, [])
        if isinstance(node, ast.Attribute):
            is_module = scope is not None or isinstance(node.value, ast.Attribute)
            found = [one for one in found if is_module or isinstance(program.parents[one], ast.ClassDef)]
            return [one for one in found if not name.startswith("__") or one in self._inherited(node)]
        # A name from a star import is filed under the module that uses it.
        homes = ast.Module if isinstance(scope, ast.Module) else ()
        return [one for one in found if (home := self._home(one)) is scope or isinstance(home, homes)]

    def ancestry(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        found = [cls]
        for one in found:
            bases = (named for base in one.bases for named in self.named(base))
            found += [base for base in bases if isinstance(base, ast.ClassDef) and base not in found]
        return found

    def called(self, node: ast.expr) -> list[Function]:
        """What a call of this name runs first."""
        found: list[Function] = []
        for one in self.named(node):
            if isinstance(one, Function):
                found.append(one)
            else:
                found += [method for method in methods_of(self.ancestry(one)) if method.name in CONSTRUCTORS]
        return found

    def _find_answering(self) -> dict[ast.AST, None]:
        entry, found = self._analysis.entry, dict[ast.AST, None]()
        lambdas = [node for node in self.loading if isinstance(node, ast.Lambda)]
        start = [part for node in lambdas for part in ast.walk(node)]
        start += self.body(entry) if entry else ()
        self.escaped |= dict.fromkeys(self._registered())
        fresh: Iterable[ast.AST] = self.loading
        while True:
            self.escaped |= dict.fromkeys(one for node in fresh for one in self._handed_over(node))
            start += [node for one in self.escaped if one.args not in found for node in self.body(one)]
            more = self.follow([node for node in start if node not in found], self._first_uses)
            if not (fresh := [node for node in more if node not in found]):
                return found
            found |= more

    def _run_by(self, node: ast.AST) -> list[Function]:
        if isinstance(node, ast.Call):
            return self.called(node.func)
        if isinstance(node, ast.expr) and self._is_decorator(node):
            return self.called(node)
        return [one for one in self.named(node) if isinstance(one, Function) and _is_property(one)]

    def _handed_over(self, node: ast.AST) -> Iterator[Function]:
        """The functions that, because of this node, may be called by code that does not name them."""
        parent = self._program.parents.get(node)
        is_called = (isinstance(parent, ast.Call) and parent.func is node) or self._is_decorator(node)
        for one in self.named(node):
            if isinstance(one, ast.ClassDef):
                yield from self._implicit(self.ancestry(one))
            elif not (is_called or _is_property(one)):
                yield one
        if isinstance(node, ast.Call) and last_name(node) == "getattr" and len(node.args) > 1:
            names = {text for text, _ in self._analysis.values.texts(node.args[1])}
            is_ours = not self._program.is_library(node.args[0])
            for one in self._all_functions() if is_ours else ():
                is_unknown = not isinstance(node.args[1], ast.Constant) and not self.loads(one)
                yield from [one] if one.name in names or (is_unknown and one.name != "finalize") else ()

    def _implicit(self, classes: list[ast.ClassDef]) -> Iterator[Function]:
        """The methods that Python, or a library's base class, calls."""
        for method in methods_of(classes):
            is_special = method.name.startswith("__") or method.name == "forward"
            is_overriding = has_unseen_base(classes) and not self.loads(method)
            if (is_special or is_overriding) and method.name not in (*CONSTRUCTORS, "__del__", "finalize"):
                yield from () if method is self._analysis.entry else [method]

    def _registered(self) -> Iterator[Function]:
        yield from self._implicit(self._analysis.lineage)
        for function in self._all_functions():
            is_decorated = any(self.named(node) for node in self._decorating(function))
            is_named = function is self._analysis.entry or function.name in (*LOADING_HOOKS, "finalize")
            if is_decorated and not (is_named or self._program.callers(function)):
                yield function

    def _inherited(self, node: ast.Attribute) -> list[Function]:
        """For `super().__init__` and `Base.__init__`: the methods of that name in the classes above."""
        owners = [one for one, _ in self._program.ancestors(node) if isinstance(one, ast.ClassDef)]
        return methods_of(self.ancestry(owners[0])[1:]) if owners else []

    def _home(self, definition: ast.AST) -> ast.AST | None:
        is_member = isinstance(self._program.parents[definition], ast.ClassDef)
        return None if is_member else self._program.scope(definition)

    def _is_decorator(self, node: ast.AST) -> bool:
        return node in getattr(self._program.parents.get(node), "decorator_list", ())

    def _all_functions(self) -> list[Function]:
        return [
            one for named in self._program.definitions.values() for one in named if isinstance(one, Function)
        ]

    def _decorating(self, function: Function) -> list[ast.AST]:
        early = [*function.decorator_list, *defaults(function).values()]
        return [node for expression in early for node in ast.walk(expression)]


def _is_property(function: Function) -> bool:
    return any(last_name(one).endswith(("property", "setter", "deleter")) for one in function.decorator_list)
