"""Which expressions may stand for an object that outlives the request.

Each has a distance: 0 if the object itself may be shared, 1 if it is the request's own but may hold a shared
one, and so on up to OWN. Order is ignored: a variable has the least distance of all that it is ever given.
"""

import ast
from collections.abc import Iterable

from handrail.check.analysis import CodeAnalysis
from handrail.check.hazards.phases import Phases, is_cached
from handrail.check.program import Function, Variable, arguments, bindings, defaults, last_name

OWN = 6
_TAKING = {"get", "getattr", "setdefault", "pop", "popleft", "next", "choice", "min", "max", "__getitem__"}
_SAME = {
    *("to", "cpu", "cuda", "half", "float", "eval", "train", "cast", "nullcontext", "vars"),
    *("view", "reshape", "squeeze", "unsqueeze", "detach", "numpy", "asarray", "as_tensor", "from_numpy"),
}
_COPYING = {
    *("copy", "dict", "list", "tuple", "set", "sorted", "reversed", "iter", "filter", "chain", "deque"),
    *("values", "children", "modules", "parameters", "state_dict", "OrderedDict"),
    *("StoppingCriteriaList", "LogitsProcessorList"),
}
_PAIRING = {"items", "enumerate", "zip", "named_children", "named_modules", "named_parameters"}
_ADDING = {"append", "appendleft", "add", "insert", "put", "setdefault"}
_SCALARS = {"str", "int", "bool", "len", "getenv", "strip", "format", "read_text", "dedent"}


def _around(distance: int) -> int:
    return min(distance + 1, OWN)


def _inside(distance: int) -> int:
    return distance if distance == OWN else max(distance - 1, 0)


class SharingAnalysis:
    def __init__(self, analysis: CodeAnalysis, phases: Phases) -> None:
        self._analysis, self._program, self._phases = analysis, analysis.program, phases
        self._distances: dict[Variable, int] = {}  # also of attributes, and of a function's "return"
        made = (one for node in phases.loading if self._makes(node) for one in phases.named(node))
        classes = [one for one in made if isinstance(one, ast.ClassDef)]
        self._lasting = {*analysis.lineage, *(one for cls in classes for one in phases.ancestry(cls))}
        for function in phases.functions:
            self._seed(function)
        before = None
        while before != self._distances:
            before = dict(self._distances)
            for node in phases.answering:
                self._spread(node)

    def is_shared(self, node: ast.AST) -> bool:
        return self.distance(node) == 0

    def distance(self, node: ast.AST) -> int:
        match node:
            case ast.Name() | ast.Attribute() if self.is_immutable(node):
                return OWN
            case ast.Name():
                return self._of_name(node)
            case ast.Attribute(value=holder, attr=name):
                field = 0 if name == "__class__" else self._distances.get((None, name), OWN)
                return min(_inside(self.distance(holder)), field)
            case ast.Subscript(value=holder, slice=ast.Slice()):
                return self.distance(holder)  # an array's slice is a view
            case ast.Subscript(value=holder) | ast.Starred(value=holder):
                return _inside(self.distance(holder))
            case ast.IfExp(body=body, orelse=orelse):
                return self._least([body, orelse])
            case ast.BoolOp(values=options):
                return self._least(options)
            case ast.NamedExpr(value=value) | ast.Await(value=value):
                return self.distance(value)
            case ast.BinOp(left=left, right=right):
                return max(self._least([left, right]), 1)
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                return _around(self._least(items))
            case ast.Dict(keys=keys, values=items):
                pairs = zip(keys, map(self.distance, items), strict=True)
                return _around(min((one if key else _inside(one) for key, one in pairs), default=OWN))
            case ast.ListComp(elt=item) | ast.GeneratorExp(elt=item) | ast.DictComp(value=item):
                return _around(self.distance(item))
            case ast.Call():
                return self._of_result(node)
        return OWN

    def is_immutable(self, node: ast.AST) -> bool:
        """A string or a number, or a global or an attribute that is only ever given those."""
        if not (variable := self._program.variable(node)):
            return _is_scalar(node)
        # What starts as None is filled in later, perhaps from where we cannot see.
        values = [one for one in self._program.assigned(node) if getattr(one, "value", one) is not None]
        return not isinstance(variable[0], Function) and bool(values) and all(map(_is_scalar, values))

    def callees(self, call: ast.Call) -> list[Function]:
        """With those that may hide behind a variable or in a table."""
        if found := self._phases.called(call.func):
            return found
        program, callee = self._program, call.func
        held = [part for value in program.assigned(callee) for part in ast.walk(value)]
        is_computed = program.is_local(callee) or isinstance(callee, ast.Subscript | ast.Call)
        is_indirect = is_computed or any(map(self._phases.named, held))
        return [one for one in self._phases.escaped if is_indirect and not _is_operator(one)]

    def _least(self, nodes: Iterable[ast.AST]) -> int:
        return min(map(self.distance, nodes), default=OWN)

    def _of_name(self, node: ast.Name) -> int:
        scope, name = variable = self._program.variable(node) or (None, "")
        if not isinstance(scope, Function):
            return 0
        inner = next(
            one for one, _ in self._program.ancestors(node) if isinstance(one, Function | ast.Lambda)
        )
        is_argument = name in (one.arg for one in inner.args.args)
        if inner is not scope and not is_argument and self._phases.loads(scope):
            return 0  # a closure that was made at load
        return 0 if name == "cls" else self._distances.get(variable, OWN)

    def _of_result(self, call: ast.Call) -> int:
        name, callees = last_name(call), self.callees(call)
        results = [0 if is_cached(one) else self._distances.get((one, "return"), OWN) for one in callees]
        if name in ("globals", "type", "import_module"):
            return 0
        if name == "super":
            method = self._program.scope(call)
            return self._distances.get((method, "self"), OWN)
        return min([*results, OWN if callees and name[:1].isupper() else self._of_library_result(call)])

    def _of_library_result(self, call: ast.Call) -> int:
        name, callee = last_name(call), call.func
        is_method = isinstance(callee, ast.Attribute) and not self._program.is_library(callee)
        source = self._least([callee.value] if is_method and isinstance(callee, ast.Attribute) else call.args)
        makers = self._program.assigned(callee.value) if isinstance(callee, ast.Attribute) else []
        if name in _TAKING and not any(last_name(one).endswith(("Session", "Client")) for one in makers):
            return min(_inside(source), self._least(call.args[1:]))
        if name in _SAME or (is_method and name.startswith("get_") and not self._phases.named(callee)):
            return source
        if name in _PAIRING:
            return _around(max(source, 1))
        if name in _COPYING:
            return min(max(source, 1), self._of_keywords(call))
        return min(_around(self._least(call.args)), self._of_keywords(call)) if name[:1].isupper() else OWN

    def _of_keywords(self, call: ast.Call) -> int:
        distances = ((keyword.arg, self.distance(keyword.value)) for keyword in call.keywords)
        return _around(min((one if name else _inside(one) for name, one in distances), default=OWN))

    def _makes(self, node: ast.AST) -> bool:
        """`Thing` in `Thing()`, `Thing.load()` and `@Thing`."""
        parent = self._program.parents.get(node)
        return isinstance(parent, ast.Call | ast.Attribute) or node in getattr(parent, "decorator_list", ())

    def _seed(self, function: Function) -> None:
        """Mark what it has that is shared whoever calls it: `self`, defaults and its class's attributes."""
        owner, signature = self._program.parents[function], function.args
        positional = [*signature.posonlyargs, *signature.args]
        is_wrapper = isinstance(owner, Function) and self._wraps_a_method(owner)
        is_bound = owner in self._lasting and self._is_method(function) and function.name != "__init__"
        for first in positional[:1]:
            if is_bound or is_wrapper or (first.arg == "self" and not isinstance(owner, ast.ClassDef)):
                self._lower((function, first.arg), 0)
        if is_wrapper and signature.vararg and not positional:
            self._lower((function, signature.vararg.arg), 1)
        for name, default in defaults(function).items():
            if not self.is_immutable(default) and not isinstance(default, ast.Tuple):
                self._lower((function, name), 0)
        members = owner.body if isinstance(owner, ast.ClassDef) and owner not in self._lasting else ()
        for target, value in (pair for member in members for pair in bindings(member)):
            if not self.is_immutable(value) and last_name(value).lower() != "field":
                self._lower((None, last_name(target)), 0)

    def _is_method(self, function: Function) -> bool:
        is_static = "staticmethod" in map(last_name, function.decorator_list)
        return isinstance(self._program.parents[function], ast.ClassDef) and not is_static

    def _wraps_a_method(self, function: Function) -> bool:
        makers = {function, *(one for one, _ in self._program.ancestors(function))}
        methods = (one for one in self._phases.functions if self._program.parents[one] in self._lasting)
        decorators = (node for one in methods for node in one.decorator_list)
        return any(
            makers.intersection(self._phases.named(getattr(node, "func", node))) for node in decorators
        )

    def _spread(self, node: ast.AST) -> None:
        for target, value in bindings(node):
            distance = self.distance(value)
            if isinstance(node, ast.For | ast.AsyncFor | ast.comprehension):
                distance = _inside(distance)
            is_unpacked = isinstance(self._program.parents[target], ast.Tuple | ast.List | ast.Starred)
            if is_unpacked and self._program.parents[value] is node:
                distance = _inside(distance)
            self._store(target, max(distance, 1) if isinstance(node, ast.AugAssign) else distance)
        match node:
            case ast.Return(value=ast.expr() as value):
                self._lower((self._program.scope(node), "return"), self.distance(value))
            case ast.Yield(value=ast.expr() as value):
                scope = self._program.scope(node)
                is_context = bool(getattr(scope, "decorator_list", ()))
                self._lower(
                    (scope, "return"), self.distance(value) if is_context else _around(self.distance(value))
                )
            case ast.Call():
                self._pass_arguments(node)

    def _pass_arguments(self, call: ast.Call) -> None:
        for function in self.callees(call):
            self._bind(call, function)
        # partial(f, x), Thread(target=f, args=(x,)) and map(f, xs)
        others = [node for node in arguments(call) if not self._phases.named(node)]
        items = [item for node in others for item in (node.elts if isinstance(node, ast.Tuple) else [node])]
        for handed in (one for node in arguments(call) for one in self._phases.named(node)):
            if isinstance(handed, Function):
                self._bind(ast.Call(call.func, items, call.keywords), handed)
        if isinstance(call.func, ast.Attribute) and call.args:
            if call.func.attr in _ADDING:
                self._store(call.func.value, _around(self.distance(call.args[-1])))
            elif call.func.attr in ("update", "extend"):
                self._store(call.func.value, max(self.distance(call.args[0]), 1))

    def _bind(self, call: ast.Call, function: Function) -> None:
        names = [one.arg for one in (*function.args.posonlyargs, *function.args.args)]
        names = names[1:] if self._is_method(function) else names
        known = {*names, *(one.arg for one in function.args.kwonlyargs)}
        for position, node in enumerate(call.args):
            takers = names[position:] if isinstance(node, ast.Starred) else names[position : position + 1]
            for name in takers:
                self._lower((function, name), self.distance(node))
            if function.args.vararg and not takers:
                self._lower((function, function.args.vararg.arg), _around(self.distance(node)))
        for keyword in call.keywords:
            if keyword.arg in known:
                self._lower((function, keyword.arg), self.distance(keyword.value))
            elif keyword.arg is None:
                for name in known:
                    entries = self._analysis.values.entries(keyword.value, name)
                    self._lower((function, name), self._least(entries))
            elif function.args.kwarg:
                self._lower((function, function.args.kwarg.arg), _around(self.distance(keyword.value)))

    def _store(self, target: ast.expr, distance: int) -> None:
        if isinstance(target, ast.Subscript):
            self._store(target.value, _around(distance))
        elif isinstance(target, ast.Attribute):
            self._lower((None, target.attr), distance)
        elif variable := self._program.variable(target):
            self._lower(variable, distance)

    def _lower(self, variable: Variable, distance: int) -> None:
        if distance < self._distances.get(variable, OWN):
            self._distances[variable] = distance


def _is_scalar(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_scalar(node.left) and _is_scalar(node.right)
    is_converted = isinstance(node, ast.Call) and last_name(node) in _SCALARS
    return is_converted or isinstance(node, ast.Constant | ast.JoinedStr)


def _is_operator(function: Function) -> bool:
    return function.name.startswith("__") and function.name != "__call__"
